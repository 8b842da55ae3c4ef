"""A request that draws tokens: first from its prefill, then from the steps that it shares with others."""

import time
from collections.abc import Callable

import numpy as np
import torch

from orbitquant.errors import NumericalError
from orbitquant.kernels.graph import Snapshot
from orbitquant.kernels.scoring import SAMPLER, Status
from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.engine.samplers import IDLE_SAMPLER
from orbitquant.runtime.engine.sequence import PagedSequence
from orbitquant.runtime.engine.ticket import Slices, Ticket, prefill


class Generation(Ticket):
    def __init__(self, request: Request, listener: Callable[["Generation"], object] | None = None) -> None:
        """`listener` is called after each new token and at the end, on whichever thread runs the scheduler."""
        # The last token that is drawn is never cached.
        super().__init__(request.prompts, request.max_tokens - 1, reuses_cache=request.reuses_cache)
        self.request, self._listener = request, listener
        self.tokens: list[int] = []  # Without an end id.
        self.status = Status.RUNNING
        self.sampler = IDLE_SAMPLER
        self.launched = 0  # Tokens that are drawn, or that steps in the queue will draw.
        self.cached_tokens = 0  # Of the prompt.
        self.launches_in_graph = 0  # Of its latest step.
        self.started_at = 0.0  # By perf_counter, when its prefill began.

    @property
    def runs_alone(self) -> bool:
        return self.request.generator is not None

    @property
    def finished(self) -> bool:
        return self.status is not Status.RUNNING

    def stop(self) -> None:
        """Ends it as if it had drawn an end id. Its listener may call this."""
        self.status = Status.STOPPED

    def start(self, decoder: Decoder) -> None:
        self.sampler = decoder.samplers.open(self.request)
        super().start(decoder)

    def release(self, decoder: Decoder) -> None:
        super().release(decoder)
        if self.sampler != IDLE_SAMPLER:
            decoder.samplers.close(self.sampler)
        if self.request.generator:
            decoder.forget_generator(self.request.generator)

    def end(self, error: BaseException | None) -> None:
        if self.status is Status.NOT_FINITE:
            error = NumericalError(
                f"the logits for new token {len(self.tokens) + 1} are NaN or infinite. "
                "The weights are probably damaged; download or quantize them again."
            )
        super().end(error)
        listener, self._listener = self._listener, None
        if listener and not self.cancelled:
            listener(self)

    def work(self, decoder: Decoder) -> Slices:
        """Prefills what the cache lacks of each sequence, and draws a token."""
        self.started_at = self.started_at or time.perf_counter()
        hidden = []
        for sequence in self.sequences:
            yield from self.reuse_prefix(decoder, sequence)
            if not self.launched and sequence is self.sequences[0]:
                self.cached_tokens = sequence.length
            hidden.append((yield from prefill(decoder, sequence, len(sequence.tokens))))
        decoder.draw_after_prefill(self.request, self.sampler, torch.stack(hidden))
        self.launched += 1
        self.accept(SAMPLER.records(Snapshot(decoder.samplers.records).read()))

    def rows(self) -> list[tuple[PagedSequence, int]]:
        """The sequence and the sampler of each row that it takes in a step."""
        return list(zip(self.sequences, (self.sampler, IDLE_SAMPLER), strict=False))

    def prepare_step(self, decoder: Decoder) -> bool:
        """Takes the pages for one more step. False if it cannot take part in that step."""
        if self.slices or self.finished or self.launched == self.request.max_tokens:
            return False
        if outgrown := [s for s in self.sequences if decoder.network.rope_offset(s.length + 1) != s.rope_offset]:
            # Past a certain length LongRoPE turns all keys by other angles, so they are computed again.
            if self.launched == len(self.tokens):
                for sequence in outgrown:
                    decoder.cache.empty(sequence)
                self.slices = self.work(decoder)
            return False
        return all(decoder.cache.extend(sequence, sequence.length + 1) for sequence in self.sequences)

    def accept(self, samplers: np.ndarray) -> None:
        """Takes its next token, or its end, from a copy of the samplers' records."""
        record = samplers[self.sampler]
        self.status = Status(record["status"])
        if self.status is Status.NOT_FINITE:
            return
        token = int(record["token"])
        for sequence in self.sequences:
            sequence.tokens.append(token)
        if self.status is not Status.STOPPED:
            self.tokens.append(token)
            if self._listener:
                self._listener(self)
