"""How this project compiles its loops: cached on disk, and free of the GIL so that heartbeats go on."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numpy.typing import NDArray

Array = NDArray[Any]
#: One element of a structured array. Its fields are numbers, which numpy's types cannot say.
Record = Any
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _compile(function: _Function, **options: bool) -> _Function:
    return cast(_Function, numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function))


def kernel(function: _Function) -> _Function:
    """Compile a function that may allocate arrays."""
    return _compile(function)


def step(function: _Function) -> _Function:
    """Compile an inner function that allocates nothing, returns no array and assigns to no slice.

    It runs without reference counting, which would otherwise cost more than a short loop's work.
    """
    return _compile(function, _nrt=False)


def inlined(function: _Function) -> _Function:
    """A small step that is called for each candidate or intent. Each array passed to a call is seven arguments."""
    return _compile(function, _nrt=False, forceinline=True)
