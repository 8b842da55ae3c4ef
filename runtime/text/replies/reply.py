"""The text side of one request: tokens in, printable pieces and a result out."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest

from orbitquant.kernels.scoring import Status
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.store.loaded_model import LoadedModel
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.replies.call_collector import Call
from orbitquant.runtime.text.replies.parts import Parts
from orbitquant.runtime.text.replies.reply_text import ReplyText
from orbitquant.runtime.text.tokens.logprobs import describe_scores


@dataclass(frozen=True)
class Timing:
    """How long the model took to load, and how fast it ran one request."""

    load_s: float
    prefill_tokens_per_s: float  # Up to the first new token, counting only the tokens that were computed.
    decode_tokens_per_s: float  # From there on, with sampling and detokenizing; 0 if nothing came after it.


@dataclass(frozen=True)
class Result:
    """A finished reply, and how it was made."""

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
    stop_string: str | None = None  # The one that ended the answer, if any did.
    reasoning_tokens: int = 0  # Those of `token_ids` that were written within the thinking, if it was kept apart.


@dataclass(frozen=True)
class CallPiece:
    """More of a tool call that is being written. A call's pieces join to its arguments, and none is empty.

    No text and no other call comes between them. They are whole JSON only with the last, whose delta has the finished
    call in `tool_calls`. A call that is cut off is never finished, and its reply ends with "length".
    """

    index: int  # The reply's calls are numbered from 0.
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Delta:
    """More of a result. A token makes at most one, unless it reaches across the start or the end of a call."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)  # Finished calls, each with its last piece.
    logprobs: list[Json] = field(default_factory=list)
    call_pieces: list[CallPiece] = field(default_factory=list)

    @classmethod
    def joined(cls, deltas: Sequence["Delta"]) -> "Delta":
        """One delta that adds what these add in turn."""
        return cls(
            "".join(delta.text for delta in deltas),
            "".join(delta.reasoning for delta in deltas),
            [call for delta in deltas for call in delta.tool_calls],
            [entry for delta in deltas for entry in delta.logprobs],
            [piece for delta in deltas for piece in delta.call_pieces],
        )


Event = Delta | Result | BaseException  # Deltas, then one of the other two.
EventListener = Callable[[Event], object]


class Reply:
    """Turns a generation's tokens into events."""

    def __init__(self, model: LoadedModel, request: Request, seed: int | None, text: ReplyText) -> None:
        self.request = request
        self._seed = seed
        self._text = text
        self._placed = model.placed
        self._load_s = model.load_s
        self._text_pieces: list[str] = []
        self._reasoning_pieces: list[str] = []
        self._calls: list[Json] = []  # Those that are finished.
        self._open_call_id = ""  # Of a call that has pieces but is not finished.
        self._logprobs: list[Json] | None = None  # None if the result is to have none.
        self._first_token_at = 0.0
        self._result: Result | None = None
        self.end_logprobs: list[Json] = []  # The entry of the end id, which a result leaves out.

    @property
    def result(self) -> Result:
        """The result, once its generation has ended without an error."""
        assert self._result is not None
        return self._result

    def generation(self, listener: EventListener = lambda _: None, *, keeps_logprobs: bool = True) -> Generation:
        """Makes the job to submit. `listener` is called on whichever thread runs the scheduler.

        Without `keeps_logprobs`, log-probabilities are only in the deltas. They take up to 11 kB a token.
        """
        if keeps_logprobs and self.request.logprobs is not None:
            self._logprobs = []
        return Generation(self.request, partial(self._on_token, listener), partial(self._on_end, listener))

    def _on_token(self, listener: EventListener, generation: Generation) -> None:
        parts = self._text.push(generation.tokens[-1])
        if self._text.stopped:
            generation.stop()
        self._send(listener, parts, describe_scores(generation.take_scores(), self._text.tokenizer))

    def _on_end(self, listener: EventListener, generation: Generation) -> None:
        """Sends the last event. The listener must get one even if the reply's ending cannot be parsed."""
        if not generation.error:
            with generation.failing_alone():
                self._send(listener, self._text.finish(was_cut=generation.status is not Status.STOPPED), [])
                self.end_logprobs = describe_scores(generation.take_scores(), self._text.tokenizer)
                self._result = self._make_result(generation)
        outcome = self._result or generation.error or generation.own_error
        assert outcome is not None
        listener(outcome)

    def _send(self, listener: EventListener, parts: Parts, logprobs: list[Json]) -> None:
        """Keeps what the result needs of a token's parts, and sends them as deltas."""
        if not self._first_token_at:
            self._first_token_at = time.perf_counter()
        if parts.text:
            self._text_pieces.append(parts.text)
        if parts.reasoning:
            self._reasoning_pieces.append(parts.reasoning)
        if self._logprobs is not None:
            self._logprobs += logprobs

        # The rest of an open call comes before any words, and a new call after them.
        words_position = 1 if self._open_call_id else 0
        deltas = [self._call_delta(piece, call) for piece, call in zip_longest(parts.pieces, parts.calls)]
        if parts.text or parts.reasoning:
            deltas.insert(words_position, Delta(parts.text, parts.reasoning))
        if logprobs:
            last = deltas.pop() if deltas else Delta()
            deltas.append(replace(last, logprobs=logprobs))
        for delta in deltas:
            listener(delta)

    def _call_delta(self, piece: Call, finished: Call | None) -> Delta:
        """The delta for a piece of a call. If that is its last, the `finished` call is kept for the result."""
        call_id = self._open_call_id or self._new_call_id()
        pieces = [CallPiece(len(self._calls), call_id, piece.name, piece.arguments)]
        if finished is None:
            self._open_call_id = call_id
            return Delta(call_pieces=pieces)
        self._open_call_id = ""
        call = {"id": call_id, "type": "function", "function": finished._asdict()}
        self._calls.append(call)
        return Delta(tool_calls=[call], call_pieces=pieces)

    def _new_call_id(self) -> str:
        """An id that follows from the seed and the chat, so that a repeated request has the same result.

        The chat's earlier ids count, since a client that keeps only its last turns may send the same tokens twice.
        """
        request = self.request
        origin = repr((request.key, self._seed, len(self._calls), list(request.prompt), self._text.earlier_call_ids))
        return f"call_{hashlib.sha256(origin.encode()).hexdigest()[:24]}"

    def _finish_reason(self, generation: Generation) -> str:
        was_cut = generation.status is not Status.STOPPED and not self._text.stopped
        if was_cut or self._open_call_id:
            return "length"
        if self._calls:
            return "tool_calls"
        return "stop"

    def _make_result(self, generation: Generation) -> Result:
        prompt_tokens = len(self.request.prompt)
        prefill_rate = (prompt_tokens - generation.cached_tokens) / (self._first_token_at - generation.started_at)
        decoded = generation.drawn - 1
        decode_rate = decoded / (time.perf_counter() - self._first_token_at) if decoded else 0.0
        return Result(
            text="".join(self._text_pieces),
            token_ids=generation.tokens,
            prompt_tokens=prompt_tokens,
            finish_reason=self._finish_reason(generation),
            seed=self._seed,
            backend=self._placed.loader.backend.name,
            fallbacks=self._placed.fallbacks,
            launches_in_graph=generation.launches_in_graph,
            timing=Timing(self._load_s, prefill_rate, decode_rate),
            cached_tokens=generation.cached_tokens,
            reasoning="".join(self._reasoning_pieces) or None,
            tool_calls=self._calls,
            logprobs=self._logprobs,
            steps=generation.step_count,
            stop_string=self._text.stop_string,
            reasoning_tokens=self._text.reasoning_tokens,
        )
