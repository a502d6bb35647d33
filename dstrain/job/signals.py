"""Requests to stop: signals, and the death of a launcher that does not pass them on."""

import os
import signal
from contextlib import suppress

import psutil

from dstrain.errors import STOP_SIGNALS


class StopRequests:
    def __init__(self) -> None:
        self.requested = False
        self._launchers: list[psutil.Process] = []
        self._siblings: list[psutil.Process] = []
        with suppress(psutil.Error):
            self._find_launchers()
            self._siblings = (
                [p for p in self._launchers[0].children() if "RANK" in p.environ()] if self._launchers else []
            )

    def listen(self) -> None:
        """Until this is called there is nothing to save, and a signal ends the process at once."""
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._request)

    def check_launchers(self) -> None:
        if any(map(_is_gone, self._launchers)):  # not `|=`, which would overwrite a signal that comes meanwhile
            self.requested = True

    def sibling_is_gone(self) -> bool:
        """Gloo raises when a rank dies, but NCCL may just wait for it."""
        return any(map(_is_gone, self._siblings))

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


def _is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
