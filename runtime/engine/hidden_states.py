"""The hidden states of given tokens, through the same prefill and cache as generation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.engine.job import Job, prefill_chunk
from orbitquant.runtime.engine.prompt import Prompt
from orbitquant.runtime.engine.slices import Slices
from orbitquant.runtime.network.projection import LoadedNorm


class HiddenStates(Job):
    """The job that computes the last layer's normalized state at every position of some ids, and draws nothing."""

    def __init__(self, ids: Sequence[int], final_norm: LoadedNorm, consume: Callable[[int, Tensor], object]) -> None:
        """`consume` gets each prefill chunk's first position and its states, float32 [tokens, width]."""
        super().__init__([Prompt(ids)], reuses_cache=False)
        self._length = len(ids)
        self._final_norm = final_norm
        self._consume = consume

    def work(self, decoder: Decoder) -> Slices:
        [sequence] = self.sequences
        while sequence.length < self._length:
            begin = sequence.length
            hidden = yield from prefill_chunk(decoder, sequence, self._length)
            states = torch.empty_like(hidden)
            normalize = decoder.network.backend.record([self._final_norm.op(hidden, states)])
            normalize()
            self._consume(begin, states)
