"""The text side of one request: tokens in, printable pieces and a result out."""

import time
from dataclasses import dataclass

from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.text.tokenizer import Detokenizer, StopFilter


@dataclass(frozen=True)
class Timing:
    load_s: float
    prefill_tokens_per_s: float  # Up to the first new token.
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


class Reply:
    def __init__(self, request: Request, seed: int | None, detokenizer: Detokenizer | None, stops: StopFilter) -> None:
        self.request, self.seed = request, seed
        self.token_ids: list[int] = []
        self.text = ""
        self._detokenizer, self._stops = detokenizer, stops
        self._began = self._first_token_at = self._ended = time.perf_counter()

    @property
    def met_stop_string(self) -> bool:
        return self._stops.stopped

    @property
    def finish_reason(self) -> str:
        """An end id is the only other way to fall short of max_tokens."""
        return "stop" if self.met_stop_string or len(self.token_ids) < self.request.max_tokens else "length"

    def push(self, token: int) -> str:
        """The text that this token lets us show, often none."""
        if not self.token_ids:
            self._first_token_at = time.perf_counter()
        self.token_ids.append(token)
        piece = self._stops.push(self._detokenizer.push(token)) if self._detokenizer else ""
        self.text += piece
        return piece

    def finish(self) -> str:
        """The text that was still held back."""
        self._ended = time.perf_counter()
        if not self.token_ids:
            self._first_token_at = self._ended
        if self._detokenizer is None or self.met_stop_string:
            return ""
        piece = self._stops.push(self._detokenizer.flush()) + self._stops.held
        self.text += piece
        return piece

    def timing(self, load_s: float) -> Timing:
        drew_end_id = self.finish_reason == "stop" and not self.met_stop_string
        steps = len(self.token_ids) + drew_end_id - 1
        prefill = len(self.request.prompt) / (self._first_token_at - self._began)
        return Timing(load_s, prefill, steps / (self._ended - self._first_token_at) if steps else 0.0)
