"""Keeping a second job out of a run's folder."""

import fcntl
import os
import socket
import threading
import time
import uuid
from contextlib import suppress

from dstrain.checkpoint.location import Location
from dstrain.errors import RunError, UserError

LOCK = ".lock"
RENEWAL_SECONDS = 2.0
EXPIRY_SECONDS = 10.0
_HOLDER = "process "


def _holder() -> str:
    return f"{_HOLDER}{os.getpid()} on {socket.gethostname()}"


def _in_use(folder: Location, holder: str) -> UserError:
    return UserError(f"{folder} is in use by another job ({holder}). Stop that job, or choose another --name.")


class _FileLock:
    """A POSIX lock on a local folder. It ends when its process dies, and forked workers do not inherit it."""

    def __init__(self, folder: Location) -> None:
        os.makedirs(folder.path, exist_ok=True)
        self._file = open((folder / LOCK).path, "a+", errors="replace")  # noqa: SIM115
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise _in_use(folder, (folder / LOCK).read().decode(errors="replace")) from None
        self._file.seek(0)
        if self._file.read(len(_HOLDER)) not in ("", _HOLDER):
            self.release()
            raise UserError(f"{folder / LOCK} is another program's file. Move it away, or choose another --name.")
        self._file.truncate(0)
        self._file.write(_holder())
        self._file.flush()

    def check(self) -> None:
        """Does nothing, since no other job can take the lock from a live process."""

    def release(self) -> None:
        self._file.close()


class _Lease:
    """A lock for object stores. The holder keeps rewriting a file, and one that stays unchanged may be taken over."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._file = folder, folder / LOCK
        self._owner = f"{_holder()}\n{uuid.uuid4().hex}\n"
        self._released = threading.Event()
        try:
            self._file.fs.pipe_file(self._file.path, self._owner.encode(), mode="create")
        except FileExistsError:
            self._take_over()
        if not self._held():
            raise _in_use(folder, self._read().partition("\n")[0])
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def check(self) -> None:
        """Raises if another job has taken over the folder."""
        if not self._held():
            raise RunError(f"another job has taken over {self._folder}")

    def release(self) -> None:
        self._released.set()
        self._renewer.join(RENEWAL_SECONDS)
        if self._held():
            self._file.remove()

    def _take_over(self) -> None:
        first_seen, deadline = self._read(), time.monotonic() + EXPIRY_SECONDS
        while (current := self._read()) and time.monotonic() < deadline:
            if current != first_seen:
                raise _in_use(self._folder, current.partition("\n")[0])
            time.sleep(RENEWAL_SECONDS / 4)
        self._file.replace(self._owner.encode())
        time.sleep(RENEWAL_SECONDS)  # of two jobs that take over at once, the later write wins

    def _read(self) -> str:
        try:
            return self._file.read().decode()
        except FileNotFoundError:
            return ""

    def _held(self) -> bool:
        return self._read().startswith(self._owner)

    def _renew(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with suppress(Exception):  # if the store is unreachable, the next save reports it
                if self._held():
                    self._file.replace(f"{self._owner}{time.time()}".encode())


Lock = _FileLock | _Lease


def lock_folder(folder: Location) -> Lock:
    """Locks a run's folder, or raises if another job is using it."""
    return _FileLock(folder) if folder.is_local else _Lease(folder)
