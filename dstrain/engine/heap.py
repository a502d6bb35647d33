"""The process's heap, where glibc manages it."""

import ctypes
import platform


def return_freed_memory() -> None:
    """Give the kernel the holes that setting up has left, into which the large flat tensors would not fit."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
