"""Moves a variable to and from an `.npy` stream, without a second copy of a large NumPy array."""

import math
import zipfile
from typing import IO, Any

import numpy as np

from tfa_ext.state import ArrayState

BLOCK_BYTES = 2**22


class Entry:
    """An array in a zip file, which is read only when it is needed."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._archive, self._name = archive, name
        with archive.open(name) as stream:
            self.shape, _, self.dtype = _read_header(stream)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with self._archive.open(self._name) as stream:
            return np.asarray(np.lib.format.read_array(stream, allow_pickle=False), dtype)

    def assign_to(self, variable: Any) -> None:
        with self._archive.open(self._name) as stream:
            read_into(variable, stream)


def write(array: np.ndarray, stream: IO[bytes]) -> None:
    np.lib.format.write_array(stream, array, (1, 0), allow_pickle=False)


def read_into(variable: Any, stream: IO[bytes]) -> None:
    """Gives `variable` the next array of `stream`."""
    shape, is_fortran, dtype = _read_header(stream)
    size = math.prod(shape)
    if isinstance(variable, ArrayState) and size * dtype.itemsize > BLOCK_BYTES:
        array = variable.numpy()
        _fill(array.T if is_fortran else array, stream, dtype)
    else:
        values = np.empty(shape, dtype, "F" if is_fortran else "C")
        _fill(values.T if is_fortran else values, stream, dtype, is_blank=True)
        variable.assign(values)


def _fill(array: np.ndarray, stream: IO[bytes], dtype: np.dtype, is_blank: bool = False) -> None:
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    count = BLOCK_BYTES // dtype.itemsize
    for start in range(0, array.size, count):
        stop = min(start + count, array.size)
        block = np.frombuffer(stream.read((stop - start) * dtype.itemsize), dtype)
        # A constant array may be read-only, and zeros that were never written take no memory.
        if is_blank or not np.array_equal(flat[start:stop], block):
            flat[start:stop] = block


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    np.lib.format.read_magic(stream)
    return np.lib.format.read_array_header_1_0(stream)
