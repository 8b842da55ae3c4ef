"""Logits for given tokens, through the same prefill, step and cache as generation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from orbitquant.errors import NumericalError
from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.engine.job import Job, prefill, prefill_chunk, wait_for_pages
from orbitquant.runtime.engine.logprobs import PendingScores, TokenScore
from orbitquant.runtime.engine.prompt import EmbeddingSpan, Prompt
from orbitquant.runtime.engine.scheduler import Scheduler
from orbitquant.runtime.engine.sizes import HEAD_ROWS
from orbitquant.runtime.engine.slices import Progress, Slices
from orbitquant.runtime.support.torch_state import plain_torch


class TeacherForcing(Job):
    """The job that computes the logits at every position of some ids, and draws nothing."""

    def __init__(
        self,
        ids: Sequence[int],
        prefilled: int,
        consume: Callable[[slice, Tensor], object],
        partition: bytes = b"",
        spans: Sequence[EmbeddingSpan] = (),
    ) -> None:
        """Feeds `prefilled` ids as a prompt, or as many as hold all spans, and the rest by decode steps.

        `consume` gets each run of positions with its logits, which are valid only during that call.
        """
        prefilled = max([prefilled, *(span.end for span in spans)])
        prompt = Prompt(ids[:prefilled], spans, partition)
        super().__init__([prompt], len(ids) - prefilled, reuses_cache=False)
        self._ids = ids
        self._prefilled = prefilled
        self._consume = consume

    def tokens_left(self, decoder: Decoder) -> int:
        return len(self._ids) - self.sequences[0].length

    def work(self, decoder: Decoder) -> Slices:
        [sequence] = self.sequences
        while sequence.length < self._prefilled:
            begin = sequence.length
            for hidden in (yield from prefill_chunk(decoder, sequence, self._prefilled)).split(HEAD_ROWS):
                end = begin + len(hidden)
                self._consume(slice(begin, end), decoder.logits(hidden))
                begin = end
                yield Progress.MADE
        for position in range(self._prefilled, len(self._ids)):
            sequence.tokens.append(self._ids[position])
            if sequence.switches_rope_at(position + 1):
                decoder.cache.empty(sequence)
                yield from prefill(decoder, sequence, position)
            yield from wait_for_pages(decoder, sequence, position + 1)
            self._consume(slice(position, position + 1), decoder.forced_step(sequence))
            yield Progress.MADE


class PromptScoring(TeacherForcing):
    """Scores each token of a prompt after the first, with its likeliest alternatives."""

    def __init__(
        self, ids: Sequence[int], alternatives: int, partition: bytes, on_end: Callable[["PromptScoring"], object]
    ) -> None:
        super().__init__(ids, len(ids), self._score, partition)
        self._alternatives = alternatives
        self._on_end = on_end
        self.scores: list[TokenScore] = []

    def end(self, error: BaseException | None) -> None:
        self.error = error
        try:
            if not self.cancelled:
                self._on_end(self)
        except Exception as failure:  # noqa: BLE001 (it is this request's alone)
            error = failure
        finally:
            super().end(error)

    def _score(self, positions: slice, logits: Tensor) -> None:
        following = torch.tensor(self._ids[positions.start + 1 : positions.stop + 1], device=logits.device)
        self.scores += PendingScores(checked_finite(logits[: len(following)]), following, self._alternatives).read()


@plain_torch()
def forced_logits(
    scheduler: Scheduler, ids: Sequence[int], prefilled: int, spans: Sequence[EmbeddingSpan] = ()
) -> Tensor:
    """The full head's logits after each id: float32 [len(ids), vocabulary], on the CPU."""
    logits = torch.empty(len(ids), scheduler.network.architecture.vocabulary)
    scheduler.complete([TeacherForcing(ids, prefilled, logits.__setitem__, spans=spans)])
    return checked_finite(logits)


@plain_torch()
def log_probabilities(scheduler: Scheduler, ids: Sequence[int], spans: Sequence[EmbeddingSpan] = ()) -> Tensor:
    """The log-probability of each id after the first, given those before it: float32 [len(ids) - 1], on the CPU."""
    following = torch.tensor([*ids[1:], 0])[:, None]  # Nothing follows the last id, so its score is dropped.
    scores = torch.empty(len(ids))

    def consume(positions: slice, logits: Tensor) -> None:
        scores[positions] = logits.log_softmax(dim=1).gather(1, following[positions].to(logits.device))[:, 0]

    scheduler.complete([TeacherForcing(ids, len(ids), consume, spans=spans)])
    return checked_finite(scores[:-1])


def checked_finite(logits: Tensor) -> Tensor:
    """Returns the logits, unless they hold NaN or infinity."""
    if not logits.isfinite().all():
        raise NumericalError("the logits hold NaN or infinity. The weights are probably damaged; replace them.")
    return logits
