"""The text side of one request: tokens in, printable pieces and a result out."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from orbitquant.kernels.scoring import Status
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.store.loaded_model import LoadedModel
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.call_syntax import Call
from orbitquant.runtime.text.logprobs import describe_scores
from orbitquant.runtime.text.reply_parser import Parts
from orbitquant.runtime.text.reply_text import ReplyText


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
    finish_reason: str  # "stop", "length" or "tool_calls"
    seed: int | None  # None if the caller gave a generator.
    backend: str
    fallbacks: list[str]
    launches_in_graph: int
    timing: Timing
    cached_tokens: int = 0  # Of the prompt, which were not computed again.
    reasoning: str | None = None  # The thinking, if it was kept apart from the text and there was any.
    tool_calls: list[Json] = field(default_factory=list)  # In OpenAI's form.
    logprobs: list[Json] | None = None  # If they were asked for: an entry for each of `token_ids`.
    steps: int = 0  # The decode steps. The first token comes from the prefill.


@dataclass(frozen=True)
class Delta:
    """What a token adds to a result."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @classmethod
    def joined(cls, deltas: Sequence["Delta"]) -> "Delta":
        return cls(
            "".join(delta.text for delta in deltas),
            "".join(delta.reasoning for delta in deltas),
            [call for delta in deltas for call in delta.tool_calls],
            [entry for delta in deltas for entry in delta.logprobs],
        )


Event = Delta | Result | BaseException  # Deltas, then one of the other two.


class Reply:
    """Turns a generation's tokens into events."""

    def __init__(self, model: LoadedModel, request: Request, seed: int | None, text: ReplyText) -> None:
        self.request, self._seed, self._text = request, seed, text
        self._placed, self._load_s = model.placed, model.load_s
        self._deltas: list[Delta] = []
        self._call_count = 0
        self._first_token_at = 0.0
        self.end_logprobs: list[Json] = []  # The entry of the end id, which a result leaves out.

    def generation(self, listener: Callable[[Event], object]) -> Generation:
        """The ticket to submit. `listener` is called on whichever thread runs the scheduler."""

        def show(parts: Parts, logprobs: list[Json]) -> None:
            self._first_token_at = self._first_token_at or time.perf_counter()
            if parts.text or parts.reasoning or parts.calls or logprobs:
                self._deltas.append(
                    Delta(parts.text, parts.reasoning, list(map(self._numbered, parts.calls)), logprobs)
                )
                listener(self._deltas[-1])

        def on_token(generation: Generation) -> None:
            parts, count = self._text.push(generation.tokens[-1]), len(generation.tokens)
            if self._text.stopped:
                generation.stop()
            show(parts, describe_scores(generation.scores[count - 1 : count], self._text.tokenizer))

        def on_end(generation: Generation) -> None:
            if not generation.error:
                show(self._text.finish(was_cut=generation.status is not Status.STOPPED), [])
                self.end_logprobs = describe_scores(generation.scores[len(generation.tokens) :], self._text.tokenizer)
            listener(generation.error or self._result(generation))

        return Generation(self.request, on_token, on_end)

    def _numbered(self, call: Call) -> Json:
        """Gives a call an id that follows from the seed, so that a repeated request has the same result."""
        self._call_count += 1
        origin = repr((self.request.key, self._seed, self._call_count, list(self.request.prompt)))
        name = f"call_{hashlib.sha256(origin.encode()).hexdigest()[:24]}"
        return {"id": name, "type": "function", "function": call._asdict()}

    def _result(self, generation: Generation) -> Result:
        prompt_tokens, whole = len(self.request.prompt), Delta.joined(self._deltas)
        prefill_rate = (prompt_tokens - generation.cached_tokens) / (self._first_token_at - generation.started_at)
        decoded = generation.drawn - 1
        decode_rate = decoded / (time.perf_counter() - self._first_token_at) if decoded else 0.0
        stopped = generation.status is Status.STOPPED or self._text.stopped
        return Result(
            text=whole.text,
            token_ids=generation.tokens,
            prompt_tokens=prompt_tokens,
            finish_reason="length" if not stopped else "tool_calls" if self._call_count else "stop",
            seed=self._seed,
            backend=self._placed.loader.backend.name,
            fallbacks=self._placed.fallbacks,
            launches_in_graph=generation.launches_in_graph,
            timing=Timing(self._load_s, prefill_rate, decode_rate),
            cached_tokens=generation.cached_tokens,
            reasoning=whole.reasoning or None,
            tool_calls=whole.tool_calls,
            logprobs=None if self.request.logprobs is None else whole.logprobs,
            steps=generation.steps,
        )
