"""How this project compiles its loops: cached on disk, and free of the GIL so that heartbeats go on."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numpy.typing import NDArray

Array = NDArray[Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile a function that may allocate arrays."""
    return cast(_Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def step(function: _Function) -> _Function:
    """Compile an inner function that allocates nothing, returns no array and assigns to no slice.

    It runs without reference counting, which would otherwise cost more than a short loop's work.
    """
    return cast(_Function, numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=False)(function))
