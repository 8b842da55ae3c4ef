"""A prompt as the engine sees it: everything that its cached keys and values depend on."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

_ID_BITS = 32


@dataclass(frozen=True)
class EmbeddingSpan:
    """A run of placeholder ids that stand for an image's embeddings, or for a part of them, such as one tile's.

    The cache tells spans apart by all their fields but the last, so that two images never share a page.
    """

    start: int
    length: int
    digest: bytes  # Of the image, and of all else that its embeddings are computed from.
    first_row: int = 0  # Where it begins among the tokens of its image's embeddings.
    # The rows and columns that its tokens fill, row by row, if RoPE turns them by those. The text that follows then goes
    # on from the larger of the two.
    grid: tuple[int, int] | None = None
    image: object = field(default=None, repr=False, compare=False)  # What the network's tower is given.

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class Prompt:
    """The tokens that a sequence starts from, and the part of the prompt cache that it may use."""

    ids: Sequence[int]
    spans: Sequence[EmbeddingSpan] = ()  # In order.
    partition: bytes = b""  # Pages and snapshots are shared only among prompts with the same partition.
    # The lengths at which later prompts are expected to part from it. They decide what is kept, and change no bit.
    branch_points: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def lasting_length(self) -> int:
        """How many of its tokens the conversation's next prompt is expected to begin with."""
        return max(self.branch_points, default=len(self))

    @property
    def rotary_lag(self) -> int:
        """By how much the rotary positions of the text behind its last span fall short of its positions."""
        return sum(span.length - max(span.grid) for span in self.spans if span.grid)

    def spans_within(self, begin: int, end: int) -> list[EmbeddingSpan]:
        """Its spans that have any of these positions."""
        return [span for span in self.spans if span.start < end and span.end > begin]

    def rotary_positions(self, begin: int, end: int) -> np.ndarray | None:
        """The time, row and column by which RoPE turns these positions: int64 [end - begin, 3]. None without grids."""
        spans = [(span, span.grid) for span in self.spans if span.grid and span.start < end]
        if not spans:
            return None
        positions = np.arange(begin, end)
        rotary = np.repeat(positions[:, None], 3, axis=1)
        for span, (rows, columns) in spans:
            is_inside = (positions >= span.start) & (positions < span.end)
            index = positions[is_inside] - span.start
            rotary[is_inside] += np.stack([0 * index, index // columns, index % columns], axis=1) - index[:, None]
            rotary[positions >= span.end] -= span.length - max(rows, columns)
        return rotary

    def span_keys(self) -> dict[int, int]:
        """For each position within a span, the number that stands for its token in the cache's keys.

        It is the span's hash followed by the placeholder id, and so equals neither an id nor another span's key.
        """
        keys = {}
        for span in self.spans:
            span_hash = int.from_bytes(hashlib.sha256(repr(span).encode()).digest())
            for position in range(span.start, span.end):
                keys[position] = span_hash << _ID_BITS | self.ids[position]
        return keys
