"""A prompt as the engine sees it: everything that its cached keys and values depend on."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

_ID_BITS = 32


@dataclass(frozen=True)
class EmbeddingSpan:
    """A run of placeholder ids that stand for embeddings from outside the vocabulary, such as an image's.

    The cache tells spans apart, so that two images never share a page. No family feeds their embeddings in yet.
    """

    start: int
    length: int
    digest: bytes  # Of all that the embeddings are computed from.
    # For each token, its rotary position on each axis, counted from the span's start. Empty if they count up as a
    # text's do. The positions of the text that follows derive from these.
    rotary_positions: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class Prompt:
    """The tokens that a sequence starts from, and the part of the prompt cache that it may use."""

    ids: Sequence[int]
    spans: Sequence[EmbeddingSpan] = ()
    partition: bytes = b""  # Pages and snapshots are shared only among prompts with the same partition.
    # The lengths at which later prompts are expected to part from it. They decide what is kept, and change no bit.
    branch_points: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def lasting_length(self) -> int:
        """How many of its tokens the conversation's next prompt is expected to begin with."""
        return max(self.branch_points, default=len(self))

    def span_keys(self) -> dict[int, int]:
        """For each position within a span, the number that stands for its token in the cache's keys.

        It is the span's hash followed by the placeholder id, and so equals neither an id nor another span's key.
        """
        keys = {}
        for span in self.spans:
            span_hash = int.from_bytes(hashlib.sha256(repr(span).encode()).digest())
            for position in range(span.start, span.start + span.length):
                keys[position] = span_hash << _ID_BITS | self.ids[position]
        return keys
