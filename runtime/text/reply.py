"""The text side of one request: tokens in, printable pieces and a result out."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from orbitquant.kernels.scoring import Status
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.store.loaded_model import LoadedModel
from orbitquant.runtime.text.streaming import Detokenizer, StopFilter


@dataclass(frozen=True)
class Timing:
    load_s: float
    prefill_tokens_per_s: float  # Up to the first new token, counting only the tokens that were computed.
    decode_tokens_per_s: float  # From there on, with sampling and detokenizing; 0 if nothing came after it.


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]  # Without the end id.
    prompt_tokens: int
    finish_reason: str  # "stop" or "length"
    seed: int | None  # None if the caller gave a generator.
    backend: str
    fallbacks: list[str]
    launches_in_graph: int
    timing: Timing
    cached_tokens: int = 0  # Of the prompt, which were not computed again.


Event = str | Result | BaseException  # Pieces of text, then one of the other two.


class Reply:
    """Turns a generation's tokens into events."""

    def __init__(
        self, model: LoadedModel, request: Request, seed: int | None, detokenizer: Detokenizer | None, stops: StopFilter
    ) -> None:
        self.request, self._pieces = request, list[str]()
        self._placed, self._load_s, self._seed = model.placed, model.load_s, seed
        self._detokenizer, self._stops = detokenizer, stops
        self._first_token_at = 0.0

    def generation(self, listener: Callable[[Event], object]) -> Generation:
        """The ticket to submit. `listener` is called on whichever thread runs the scheduler."""

        def show(piece: str) -> None:
            self._first_token_at = self._first_token_at or time.perf_counter()
            if piece:
                self._pieces.append(piece)
                listener(piece)

        def on_end(generation: Generation) -> None:
            if not generation.error:
                show(self._held_back())
            listener(generation.error or self._result(generation))

        return Generation(self.request, lambda generation: show(self._push(generation)), on_end)

    def _push(self, generation: Generation) -> str:
        """The text that the latest token lets us show, often none."""
        token = generation.tokens[-1]
        piece = self._stops.push(self._detokenizer.push(token), token) if self._detokenizer else ""
        if self._stops.stopped:
            generation.stop()
        return piece

    def _held_back(self) -> str:
        if self._detokenizer is None or self._stops.stopped:
            return ""
        return self._stops.push(self._detokenizer.flush()) + self._stops.held

    def _result(self, generation: Generation) -> Result:
        prompt_tokens, stopped = len(self.request.prompt), generation.status is Status.STOPPED
        steps = len(generation.tokens) + (stopped and not self._stops.stopped) - 1  # An end id took a step too.
        prefill_rate = (prompt_tokens - generation.cached_tokens) / (self._first_token_at - generation.started_at)
        decode_rate = steps / (time.perf_counter() - self._first_token_at) if steps else 0.0
        return Result(
            text="".join(self._pieces),
            token_ids=generation.tokens,
            prompt_tokens=prompt_tokens,
            finish_reason="stop" if stopped or self._stops.stopped else "length",
            seed=self._seed,
            backend=self._placed.loader.backend.name,
            fallbacks=self._placed.fallbacks,
            launches_in_graph=generation.launches_in_graph,
            timing=Timing(self._load_s, prefill_rate, decode_rate),
            cached_tokens=generation.cached_tokens,
        )
