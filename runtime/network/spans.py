"""What a prefill chunk takes from a vision tower: embeddings in the place of some of its tokens'."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from orbitquant.kernels.op import Op, TorchCall


class Tower(Protocol):
    """Turns images into embeddings, on a thread of its own."""

    working_bytes: int  # The most that it takes of the device. Footprint.working_bytes plans for that.
    # Set while it needs the memory that is planned for prefill chunks. None may begin until this is done.
    borrowed_memory: Future[None] | None

    def embed(self, image: Any, partition: bytes) -> Future[Tensor]:
        """Starts on the `image` of an EmbeddingSpan, and returns at once. The result is float32 [parts, tokens, width].

        It is on the CPU, and nobody writes to it. Its first part takes the place of the tokens' scaled embeddings, and
        part 1 + i, if it has one, is added to the output of layer i. A result is reused only within a `partition`.
        """

    def close(self) -> None:
        """Frees its weights and its results. Images that it has not begun fail."""


@dataclass(frozen=True)
class SpanInputs:
    """Runs of a chunk's rows, each with its part of a tower's result, which is on the rows' device."""

    runs: Sequence[tuple[slice, Tensor]] = ()

    def overwriting_ops(self, embedded: Tensor) -> Iterator[Op]:
        """Yields the ops that put the images' embeddings among the tokens' in embedded [rows, width]."""
        for rows, parts in self.runs:
            yield TorchCall(partial(embedded[rows].copy_, parts[0]))

    def adding_ops(self, layer_index: int, residual: Tensor) -> Iterator[Op]:
        """Yields the ops that add a tower's deeper features to a layer's output, as Qwen's DeepStack does."""
        for rows, parts in self.runs:
            if 1 + layer_index < len(parts):
                yield TorchCall(partial(residual[rows].add_, parts[1 + layer_index]))


NO_SPANS = SpanInputs()
