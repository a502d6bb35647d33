"""Requests to stop: signals, and the death of a launcher that does not pass them on."""

import os
import signal
from contextlib import suppress

import psutil

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class StopRequests:
    def __init__(self) -> None:
        self.requested = False
        self._launchers: list[psutil.Process] = []
        with suppress(psutil.Error):
            self._find_launchers()

    def listen(self) -> None:
        """Until this is called there is nothing to save, and a signal ends the process at once."""
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._request)

    def check_launchers(self) -> None:
        try:
            self.requested |= any(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in self._launchers)
        except psutil.NoSuchProcess:
            self.requested = True

    def _request(self, *arguments: object) -> None:
        self.requested = True

    def _find_launchers(self) -> None:
        """The `deepspeed` command starts a launcher, which starts the ranks. Killed, the command tells neither."""
        parent = psutil.Process(os.getppid())
        if "TORCHELASTIC_RUN_ID" in os.environ:
            self._launchers = [parent]
        elif "deepspeed.launcher.launch" in parent.cmdline():
            self._launchers = [parent]
            command = psutil.Process(parent.ppid())
            if any(
                os.path.basename(word) in ("deepspeed", "ds", "deepspeed.launcher.runner")
                for word in command.cmdline()[:4]
            ):
                self._launchers.append(command)
            else:
                # A shell shares its child's session. An adoptive parent does not: the command has died already.
                self.requested = os.getsid(parent.pid) not in (parent.pid, os.getsid(command.pid))
