"""Turns C++ symbols into names, with the demangler of the C++ runtime that DuckDB and Arrow need anyway."""

import ctypes
from collections.abc import Callable
from functools import cache

_RUNTIMES = ("libstdc++.so.6", "libc++abi.dylib", "libc++abi.so.1")


def is_mangled(name: str) -> bool:
    return name.startswith("_Z")


def demangled(symbol: str) -> str:
    """The symbol itself if it is not mangled, or cannot be demangled."""
    demangle = _demangler() if is_mangled(symbol) else None
    return (demangle and demangle(symbol)) or symbol


@cache
def _demangler() -> Callable[[str], str | None] | None:
    for name in _RUNTIMES:
        try:
            function, free = ctypes.CDLL(name)["__cxa_demangle"], ctypes.CDLL(None).free
            break
        except (OSError, AttributeError):
            continue
    else:
        return None
    function.argtypes = (ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    function.restype = ctypes.c_void_p
    free.argtypes, free.restype = (ctypes.c_void_p,), None

    def demangle(symbol: str) -> str | None:
        address = function(symbol.encode(), None, None, None)
        try:
            return ctypes.string_at(address).decode(errors="replace") if address else None
        finally:
            free(address)

    return demangle
