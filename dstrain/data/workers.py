"""Forked worker processes that ignore stop signals and die with the main process.

torch's DataLoader does not fit: its workers die of SIGTERM, its SIGCHLD handler raises at any point of the main
process, and its batches need room in /dev/shm.
"""

import ctypes
import gc
import io
import os
import pickle
import signal
import socket
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from queue import SimpleQueue
from typing import Any, Generic, NoReturn, TypeVar

import torch

from dstrain.errors import STOP_SIGNALS, RunError, UserError
from dstrain.heap import keep_freed_memory

Item = TypeVar("Item")
Result = TypeVar("Result")

PR_SET_PDEATHSIG = 1
SOCKET_BUFFER_BYTES = 4 * 2**20


@dataclass(frozen=True)
class _Worker:
    pid: int
    channel: socket.socket


class WorkerPool(Generic[Item, Result]):
    """Runs `function` in `count` processes, or in the caller if `count` is 0.

    Results for a CUDA `device` arrive in pinned memory. The kernel kills the workers when the thread that made the pool
    ends.
    """

    def __init__(self, function: Callable[[Item], Result], count: int, device: torch.device | None = None) -> None:
        self.count = count
        self._function = function
        self._pin_for = device if device is not None and device.type == "cuda" else None
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        # A thread per worker waits for its result with the interpreter lock released.
        self._threads = ThreadPoolExecutor(max(count, 1), thread_name_prefix="dstrain-data")
        workers: list[_Worker] = []
        self.close = weakref.finalize(self, _stop, os.getpid(), workers, self._threads)
        for _ in range(count):
            workers.append(_fork(function, feeds_gpu=self._pin_for is not None))
            self._idle.put(workers[-1])

    def map(self, items: Iterable[Item], spare: int = 2) -> Iterator[tuple[Result, Result | None]]:
        """Yields each item's result in order, paired with the next result if that is ready too.

        At most `count + spare` results are being computed or waiting.
        """
        if self.count == 0:
            yield from ((self._function(item), None) for item in items)
            return
        submitted = (self._threads.submit(self._run, item) for item in items)
        yield from in_order(submitted, self.count + spare)

    def _run(self, item: Item) -> Result:
        if self._pin_for is not None:
            torch.cuda.set_device(self._pin_for)  # or pinning would make a context on GPU 0
        worker = self._idle.get()
        try:
            _send(worker.channel, item)
            result = _receive(worker.channel, pin=self._pin_for is not None)
        except (EOFError, OSError):
            raise RunError(
                f"Data worker {worker.pid} died. If the machine ran out of memory, lower dataloader.num_workers; "
                "with 0 workers a crash in the data set shows itself."
            ) from None
        finally:
            self._idle.put(worker)
        if isinstance(result, Exception):
            raise result
        return result


def in_order(submitted: Iterator[Future[Result]], ahead: int) -> Iterator[tuple[Result, Result | None]]:
    """Yields each future's result, paired with the next result if that is ready too.

    Taking a future from `submitted` starts its work, and at most `ahead` are taken in advance.
    """
    pending: deque[Future[Result]] = deque(islice(submitted, ahead))
    try:
        while pending:
            result = pending.popleft().result()
            pending.extend(islice(submitted, 1))
            ready = pending and pending[0].done() and not pending[0].exception()
            yield result, pending[0].result() if ready else None
    finally:
        for future in pending:
            future.cancel()


def _stop(owner: int, workers: list[_Worker], threads: ThreadPoolExecutor) -> None:
    if os.getpid() != owner:
        return
    threads.shutdown(wait=False, cancel_futures=True)
    for worker in workers:
        with suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGKILL)
    for worker in workers:
        with suppress(ChildProcessError):
            os.waitpid(worker.pid, 0)
        worker.channel.close()


def _fork(function: Callable[[Any], Any], feeds_gpu: bool) -> _Worker:
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.settimeout(None)  # whatever socket.setdefaulttimeout says
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
    parent = os.getpid()
    sys.stdout.flush()  # or a worker that prints would repeat what is in the buffer
    # Blocked across the fork, so that none can arrive before the worker ignores them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if (pid := os.fork()) == 0:
            if feeds_gpu:  # the worker of a CPU run inherits this setting
                keep_freed_memory()
            _serve(function, theirs, parent)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
    return _Worker(pid, ours)


def _serve(function: Callable[[Any], Any], channel: socket.socket, parent: int) -> NoReturn:
    try:
        gc.freeze()  # a collection would write to, and so copy, every page of inherited objects
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        while os.getppid() == parent:
            item = _receive(channel, pin=False)
            try:
                _send(channel, function(item))
            except (UserError, RunError) as error:
                _send(channel, error)
            except Exception:
                _send(channel, RunError(f"A data worker failed:\n{traceback.format_exc()}"))
    finally:
        os._exit(1)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def _send(channel: socket.socket, message: object) -> None:
    """Sends a pickled message. Its tensors follow as raw bytes, to be read straight into pinned memory."""
    body = io.BytesIO()
    pickler = _Pickler(body)
    pickler.dump(message)
    tensors = pickler.tensors
    header = pickle.dumps(([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors], body.getvalue()))
    channel.sendall(len(header).to_bytes(8, "little") + header)
    for tensor in tensors:
        channel.sendall(_bytes_of(tensor))


def _receive(channel: socket.socket, *, pin: bool) -> Any:
    def fill(buffer: memoryview) -> memoryview:
        rest = buffer
        while rest.nbytes:
            if (count := channel.recv_into(rest, 0, socket.MSG_WAITALL)) == 0:
                raise EOFError
            rest = rest[count:]
        return buffer

    length = int.from_bytes(fill(memoryview(bytearray(8))), "little")
    layouts, body = pickle.loads(fill(memoryview(bytearray(length))))
    tensors = [torch.empty_strided(shape, strides, dtype=dtype, pin_memory=pin) for shape, strides, dtype in layouts]
    for tensor in tensors:
        fill(_bytes_of(tensor))
    return _Unpickler(body, tensors).load()


class _Pickler(pickle.Pickler):
    def __init__(self, body: io.BytesIO) -> None:
        super().__init__(body)
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not torch.Tensor or value.layout != torch.strided or not value.is_contiguous():
            return None
        self.tensors.append(value.detach())
        return len(self.tensors) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, body: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(body))
        self.tensors = tensors

    def persistent_load(self, number: int) -> torch.Tensor:
        return self.tensors[number]
