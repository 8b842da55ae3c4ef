"""What OpenAI's chat completions and completions have in common: errors, usage, and the frame around the choices."""

import json
import secrets
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import ClassVar

from orbitquant.runtime.serve.errors import ApiError
from orbitquant.runtime.serve.protocols.interface import (
    AnswerEvent,
    AnswerWriter,
    ApiRequest,
    End,
    Output,
    Post,
    Usage,
    Waiting,
)
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.body import Body
from orbitquant.runtime.text.bodies.fields import FieldError, read_switch
from orbitquant.runtime.text.bodies.openai_body import USER_KEYS
from orbitquant.runtime.text.replies.reply import Delta

_HEARTBEAT = ": waiting\n\n"  # A comment, which a client skips but counts as a sign of life.


class ChoicesWriter(AnswerWriter):
    """Writes an answer or a chunk as a list of choices. A subclass writes what a choice holds."""

    ID_PREFIX: ClassVar[str]
    ANSWER_OBJECT: ClassVar[str]  # The `object` of a whole answer.
    CHUNK_OBJECT: ClassVar[str]  # The `object` of a stream's chunks.

    def __init__(self, model_name: str, body: Body, *, include_usage: bool) -> None:
        self._model_name = model_name
        self._body = body
        self._include_usage = include_usage
        self._id = f"{self.ID_PREFIX}-{secrets.token_hex(12)}"
        self._created = int(time.time())

    @abstractmethod
    def whole_content(self, whole: Delta) -> Json:
        """The keys that hold a whole choice's text."""

    @abstractmethod
    def chunk_content(self, choice: int, delta: Delta) -> Json:
        """The keys that hold a chunk's text. It is called in the order of a choice's deltas."""

    @abstractmethod
    def logprobs(self, choice: int, entries: list[Json]) -> Json:
        """The log-probabilities of a choice's next tokens."""

    def answer(self, choices: Sequence[End], usage: Usage) -> Json:
        written = []
        for end in choices:
            logprobs = None
            if self._body.settings.logprobs is not None:
                logprobs = self.logprobs(end.choice, end.delta.logprobs)
            written.append(_choice(end.choice, self.whole_content(end.delta), logprobs, end.finish_reason))
        return self._frame(self.ANSWER_OBJECT, written) | {"usage": _usage(usage)}

    async def stream(self, events: AsyncIterator[AnswerEvent]) -> AsyncIterator[str]:
        closing = "data: [DONE]\n\n"
        try:
            async for event in events:
                if isinstance(event, Waiting):
                    yield _HEARTBEAT
                elif not isinstance(event, Usage):
                    yield server_sent(self.chunk(event))
                elif self._include_usage:
                    closing = server_sent(self._frame(self.CHUNK_OBJECT, []) | {"usage": _usage(event)}) + closing
        except ApiError as error:
            closing = server_sent(error_body(error))  # OpenAI's clients raise on such a chunk.
        yield closing

    def chunk(self, event: Output | End) -> Json:
        """The chunk that carries an event."""
        content = self.chunk_content(event.choice, event.delta)
        logprobs = self.logprobs(event.choice, event.delta.logprobs) if event.delta.logprobs else None
        finish_reason = event.finish_reason if isinstance(event, End) else None
        return self._chunk(event.choice, content, logprobs, finish_reason)

    def _chunk(self, index: int, content: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        chunk = self._frame(self.CHUNK_OBJECT, [_choice(index, content, logprobs, finish_reason)])
        if self._include_usage:
            chunk["usage"] = None
        return chunk

    def _frame(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self._id, "object": kind, "created": self._created, "model": self._model_name, "choices": choices}


def read_request(post: Post, body: Body, writer_class: type[ChoicesWriter]) -> ApiRequest:
    """Completes a request from the fields that only a server needs: whether to stream, and for which user."""
    options = post.fields.get("stream_options", {})
    if not isinstance(options, dict):
        raise FieldError("stream_options", 'stream_options must be an object, such as {"include_usage": true}.')
    post.ignored.add_unknown(options, ("include_usage", "include_obfuscation"), "stream_options.")
    return ApiRequest(
        body=body,
        stream=read_switch(post.fields, "stream"),
        users=[post.fields.get(key) for key in USER_KEYS],
        writer=writer_class(post.model_name, body, include_usage=read_switch(options, "include_usage")),
    )


def error_body(error: ApiError) -> Json:
    """Writes an error in OpenAI's format."""
    if error.status >= 500:
        kind = "server_error"
    elif error.status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": error.code}}


def server_sent(chunk: Json) -> str:
    """Writes a chunk as a server-sent event without a name."""
    return f"data: {json.dumps(chunk)}\n\n"


def _choice(index: int, content: Json, logprobs: Json | None, finish_reason: str | None) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
