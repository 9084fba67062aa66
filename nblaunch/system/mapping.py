"""Maps files into memory without keeping them open."""

import ctypes
import mmap
import os
from pathlib import Path

_MAP_FIXED = 0x10  # on Linux and on macOS
_mmap = ctypes.CFUNCTYPE(
    ctypes.c_void_p,
    *(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64),
    use_errno=True,
)(("mmap", ctypes.CDLL(None)))


def map_privately(path: Path) -> memoryview:
    """The file's bytes, copy-on-write. Each call gives memory of its own.

    Before Python 3.13 an `mmap` object keeps its file open, and a model may have more files than
    a process can open. So an anonymous one owns the addresses, and the file is mapped over them.
    """
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        owner = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(owner))
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        if _mmap(address, size, access, flags, file.fileno(), 0) != address:
            raise OSError(code := ctypes.get_errno(), os.strerror(code), str(path))
    return memoryview(owner)
