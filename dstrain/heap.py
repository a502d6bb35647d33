"""Controls when glibc's allocator returns freed memory to the system."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_USUAL_TRIM_THRESHOLD, _USUAL_MMAP_MAX = 2**17, 2**16
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory(keep: bool = True) -> None:
    """Makes glibc keep large freed blocks. Otherwise each step on a CPU would page all its activations in again."""
    if _LIBC and "MALLOC_MMAP_MAX_" not in os.environ:
        _LIBC.mallopt(_M_MMAP_MAX, 0 if keep else _USUAL_MMAP_MAX)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1 if keep else _USUAL_TRIM_THRESHOLD)
        if not keep:
            return_freed_memory()


def return_freed_memory() -> None:
    """Returns the heap's free pages to the system. Setting up leaves holes that are too small for large tensors."""
    if _LIBC:
        _LIBC.malloc_trim(0)
