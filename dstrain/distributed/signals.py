"""Detects requests to stop: a signal, or the death of a launcher that does not forward signals."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from dstrain.errors import STOP_SIGNALS


def handle_stop_signals(handler: Callable[..., None]) -> dict[int, Any]:
    """Installs `handler` for the stop signals, and returns the previous handlers. Under nohup, SIGHUP stays ignored."""
    numbers = [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    return {number: signal.signal(number, handler) for number in numbers}


class StopRequests:
    """Sets `requested` when the job should save and stop. If `interactive`, a second Ctrl-C interrupts at once."""

    def __init__(self, *, interactive: bool = False) -> None:
        self.requested, self._interactive = False, interactive
        self.last_signal: int | None = None
        self._earlier_handlers: dict[int, Any] = {}
        self._launchers: list[psutil.Process] = []
        self._siblings: list[psutil.Process] = []
        with suppress(psutil.Error):
            self._find_launchers()
            if self._launchers:
                self._siblings = [child for child in self._launchers[0].children() if "RANK" in child.environ()]

    def listen(self) -> None:
        """Starts to catch signals. Before this there is nothing to save, so a signal ends the process at once."""
        if threading.current_thread() is threading.main_thread():
            self._earlier_handlers = handle_stop_signals(self._request) | self._earlier_handlers

    def stop_listening(self) -> None:
        while self._earlier_handlers:
            number, handler = self._earlier_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def check_launchers(self) -> None:
        if any(map(_is_gone, self._launchers)):  # not `|=`, which would overwrite a signal that comes meanwhile
            self.requested = True

    def sibling_is_gone(self) -> bool:
        """Whether another rank on this machine has died. Gloo would raise an error, but NCCL may just wait."""
        return any(map(_is_gone, self._siblings))

    def _request(self, number: int, frame: object) -> None:
        if self._interactive and self.last_signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # the user will not wait for the save
        self.requested, self.last_signal = True, number

    def _find_launchers(self) -> None:
        """Finds the processes whose death means that the job should stop.

        The `deepspeed` command starts a launcher, which starts the ranks. If the command is killed, neither is told.
        """
        parent = psutil.Process(os.getppid())
        if "TORCHELASTIC_RUN_ID" in os.environ or "OMPI_COMM_WORLD_RANK" in os.environ:
            self._launchers = [parent]
        elif "deepspeed.launcher.launch" in parent.cmdline():
            self._launchers = [parent]
            command = psutil.Process(parent.ppid())
            programs = {os.path.basename(word) for word in command.cmdline()[:4]}
            if programs & {"deepspeed", "ds", "deepspeed.launcher.runner"}:
                self._launchers.append(command)
            else:
                # A parent in another session has adopted the launcher, so the command has already died.
                self.requested = os.getsid(parent.pid) not in (parent.pid, os.getsid(command.pid))


def _is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
