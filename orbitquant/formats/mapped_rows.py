"""Reads rows of a matrix that is too large for memory, and that may be stored as several tensors."""

import mmap
import os
from collections.abc import Iterator, Sequence

import numpy as np

from orbitquant.errors import InputError
from orbitquant.formats.tensor_files import Location

# A page that has been read counts as the process's memory, with its page table, until its mapping ends. So the
# mappings are made anew after so many rows.
_ROWS_FOR_A_MAPPING = 256


class MappedRows:
    """The rows of some tensors [rows, columns], one after the other, as bytes. Any thread may read them."""

    def __init__(self, parts: Sequence[Location], row_bytes: int) -> None:
        self._parts = parts
        self._row_bytes = row_bytes
        # Where each part begins, and where the last one ends.
        self._first_rows = np.cumsum([0, *(part.stored_header.shape[0] for part in parts)])
        self._mapped: dict[int, np.ndarray] = {}  # By the index of the part.
        self._rows_read = 0  # Through those mappings.

    def scattered(self, numbers: np.ndarray) -> np.ndarray:
        """The rows with these ascending numbers, as uint8 [numbers, row bytes].

        All are asked for before the first is waited for, so that a disk can work on many at once.
        """
        by_part = list(self._by_part(numbers))
        for index, rows in by_part:
            self._request(index, rows)
        batches = []
        for index, rows in by_part:
            for begin in range(0, len(rows), _ROWS_FOR_A_MAPPING):
                batches.append(self._gather(index, rows[begin : begin + _ROWS_FOR_A_MAPPING]))
        return np.concatenate(batches)

    def consecutive(self, numbers: np.ndarray) -> np.ndarray:
        """The same for numbers without gaps. They bypass the mappings, which would read them a page at a time."""
        runs = []
        for index, rows in self._by_part(numbers):
            part = self._parts[index]
            descriptor, start = part.file.place_of(part.stored_name)
            size = len(rows) * self._row_bytes
            content = os.pread(descriptor, size, start + int(rows[0]) * self._row_bytes)
            if len(content) < size:
                raise InputError(f"{part.file.path} changed while it was being read. Try again once it is saved.")
            runs.append(np.frombuffer(content, np.uint8).reshape(len(rows), self._row_bytes))
        return np.concatenate(runs)

    def part_of(self, number: int) -> Location:
        """The tensor that holds a row."""
        return self._parts[int(np.searchsorted(self._first_rows, number, side="right")) - 1]

    def _by_part(self, numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """The index of each part that has some of these rows, with their numbers within it."""
        bounds = np.searchsorted(numbers, self._first_rows)
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            yield index, numbers[bounds[index] : bounds[index + 1]] - self._first_rows[index]

    def _request(self, index: int, rows: np.ndarray) -> None:
        """Has the system start to read some rows. Unlike madvise, this call lets other threads run meanwhile."""
        part = self._parts[index]
        descriptor, start = part.file.place_of(part.stored_name)
        if hasattr(os, "posix_fadvise"):  # macOS lacks it.
            for offset in (start + rows * self._row_bytes).tolist():
                os.posix_fadvise(descriptor, offset, self._row_bytes, os.POSIX_FADV_WILLNEED)

    def _gather(self, index: int, rows: np.ndarray) -> np.ndarray:
        matrix = self._mapped.get(index)
        if matrix is None:
            matrix = self._map(index)
            self._mapped[index] = matrix
        self._rows_read += len(rows)
        if self._rows_read >= _ROWS_FOR_A_MAPPING:
            self._rows_read = 0
            self._mapped = {}  # A mapping ends once no thread is reading from it.
        return matrix.take(rows, axis=0)

    def _map(self, index: int) -> np.ndarray:
        """Maps a part. The mapping is read-only, since Linux refuses any other that exceeds the memory."""
        part = self._parts[index]
        descriptor, start = part.file.place_of(part.stored_name)
        size = int(self._first_rows[index + 1] - self._first_rows[index]) * self._row_bytes
        lead = start % mmap.ALLOCATIONGRANULARITY
        mapping = mmap.mmap(descriptor, lead + size, access=mmap.ACCESS_READ, offset=start - lead)
        mapping.madvise(mmap.MADV_RANDOM)  # The next row is never near, so reading ahead would only fill the memory.
        return np.frombuffer(mapping, np.uint8, size, lead).reshape(-1, self._row_bytes)
