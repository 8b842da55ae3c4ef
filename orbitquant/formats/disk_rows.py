"""Reads rows of a matrix that is too large for memory, and that may be stored as several tensors.

The files are not mapped. A mapping would kill the process if its file were cut or its disk failed, and its pages would
count as the process's memory. Nor would it be faster, since nearly every row would cost a page fault.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from orbitquant.formats.tensor_files import Location


class DiskRows:
    """The rows of some tensors [rows, columns], one after the other, as bytes. Any thread may read them."""

    def __init__(self, parts: Sequence[Location], row_bytes: int) -> None:
        self._parts = parts
        self._row_bytes = row_bytes
        # Where each part begins, and where the last one ends.
        self._first_rows = np.cumsum([0, *(part.stored_header.shape[0] for part in parts)])

    def scattered(self, numbers: np.ndarray) -> np.ndarray:
        """The rows with these ascending numbers, as uint8 [numbers, row bytes].

        All are asked for before the first is waited for, so that a disk can work on many at once.
        """
        by_part = list(self._offsets_by_part(numbers))
        for part, offsets in by_part:
            part.file.request_spans(part.stored_name, offsets.tolist(), self._row_bytes)
        rows = []
        for part, offsets in by_part:
            rows += part.file.read_spans(part.stored_name, offsets.tolist(), self._row_bytes)
        return self._joined(rows)

    def consecutive(self, numbers: np.ndarray) -> np.ndarray:
        """The same for numbers without gaps, with one read for each part."""
        runs = []
        for part, offsets in self._offsets_by_part(numbers):
            runs += part.file.read_spans(part.stored_name, [int(offsets[0])], len(offsets) * self._row_bytes)
        return self._joined(runs)

    def part_of(self, number: int) -> Location:
        """The tensor that holds a row."""
        return self._parts[int(np.searchsorted(self._first_rows, number, side="right")) - 1]

    def _offsets_by_part(self, numbers: np.ndarray) -> Iterator[tuple[Location, np.ndarray]]:
        """Each part that has some of these rows, and the bytes within it at which they begin."""
        bounds = np.searchsorted(numbers, self._first_rows)
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            own_numbers = numbers[bounds[index] : bounds[index + 1]] - self._first_rows[index]
            yield self._parts[index], own_numbers * self._row_bytes

    def _joined(self, spans: list[bytes]) -> np.ndarray:
        return np.frombuffer(b"".join(spans), np.uint8).reshape(-1, self._row_bytes)
