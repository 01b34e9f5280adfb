"""Dot products of 16-bit integers, for which numpy has no fast loop."""

import numpy as np
from numpy.typing import NDArray

from llamavision._core.context import Integers
from llamavision._core.native import ffi, lib


def dot_rows(rows: NDArray[np.int16], vector: NDArray[np.int16]) -> Integers:
    """Each row's dot product with the vector. The products must fit 32 bits."""
    assert rows.shape[1:] == vector.shape
    products = np.empty(len(rows), np.int32)
    matrix, factors = (ffi.from_buffer("int16_t[]", one) for one in (rows, vector))
    lib.lv_dot_rows(matrix, *rows.shape, factors, ffi.from_buffer("int32_t[]", products))
    return products
