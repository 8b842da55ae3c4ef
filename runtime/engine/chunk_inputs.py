"""What a prefill chunk is computed from: its tokens, their positions, and the embeddings of any images among them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orbitquant.runtime.engine.sequence import PagedSequence
from orbitquant.runtime.engine.slices import Progress, Slices
from orbitquant.runtime.network.mixers import PromptSpan
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.network.spans import SpanInputs


class ChunkInputs(NamedTuple):
    """All of it is on the network's device."""

    rows: Tensor
    place: PromptSpan
    spans: SpanInputs


def request_embeddings(network: Network, sequence: PagedSequence, end: int) -> None:
    """Has the tower start on the images in a sequence's next chunk.

    The sequence drops the futures of any others. The tower gives up an image whose future nobody holds.
    """
    earlier = sequence.embeddings
    sequence.embeddings = {}
    for span in sequence.prompt.spans_within(sequence.length, end):
        assert network.tower, "a prompt has images only if its model has a tower"
        if span.digest not in sequence.embeddings:
            started = earlier.get(span.digest) or network.tower.embed(span.image, sequence.prompt.partition)
            sequence.embeddings[span.digest] = started


def wait_for_embeddings(sequence: PagedSequence) -> Slices:
    """Yields until the tower has done the images that a sequence has requested."""
    while not sequence.has_its_embeddings:
        yield Progress.MADE  # The scheduler passes a job over until its embeddings are done.


def wait_for_borrowed_memory(network: Network, sequence: PagedSequence) -> Slices:
    """Yields while the tower works in the memory that a sequence's next chunk would take."""
    while network.tower:
        sequence.borrowed_memory = network.tower.borrowed_memory
        if sequence.borrowed_memory is None:
            return
        yield Progress.MADE


def chunk_inputs(network: Network, sequence: PagedSequence, end: int, rope_offset: int) -> ChunkInputs:
    """The inputs of a sequence's uncached positions before `end`. Its embeddings must be done; it raises their error."""
    architecture = network.architecture
    device = network.backend.device
    begin = sequence.length
    tokens = sequence.tokens[begin:end]
    last_keys = np.arange(begin, end, dtype=np.int32)
    runs = []
    for span in sequence.prompt.spans_within(begin, end):
        first = max(span.start, begin)
        count = min(span.end, end) - first
        rows = slice(first - begin, first - begin + count)
        embeddings = sequence.embeddings[span.digest].result().narrow(1, span.first_row + first - span.start, count)
        runs.append((rows, embeddings.to(device)))
        last_keys[rows] = first + count - 1
        if architecture.layer_inputs:
            tokens[rows] = [architecture.layer_inputs.span_token] * count

    rotary = sequence.prompt.rotary_positions(begin, end)
    place = PromptSpan(
        sequence.index,
        begin,
        rope_offset if rotary is None else -begin,
        rotary_positions=None if rotary is None else torch.from_numpy(rotary).to(device),
        last_keys=torch.from_numpy(last_keys).to(device) if runs else None,
    )
    return ChunkInputs(place.rows(tokens).to(device), place, SpanInputs(runs))
