"""Anthropic's Messages API: messages in, and an assistant's message of content blocks out."""

import re
import secrets
import time
from collections.abc import AsyncIterator, Sequence

from orbitquant.runtime.serve.errors import ApiError
from orbitquant.runtime.serve.protocols.interface import (
    AnswerEvent,
    AnswerWriter,
    ApiRequest,
    Count,
    End,
    Endpoint,
    Post,
    Usage,
    Waiting,
    named_event,
)
from orbitquant.runtime.serve.protocols.messages_blocks import BlockStream, whole_blocks
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.anthropic_body import read_messages_body
from orbitquant.runtime.text.bodies.fields import FieldError, read_switch
from orbitquant.runtime.text.replies.reply import Delta

# Claude Code gives up after ten minutes of nothing but pings. Other clients may take any message_delta for the last
# one, so an empty one is sent only when pings have gone on for this long.
MAX_PINGING_S = 240

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_NOT_STOPPED = {"stop_reason": None, "stop_sequence": None}
_SESSION_IN_USER_ID = re.compile(r'"session_id"|_session_')  # Claude Code's newer and older spelling.


class MessageWriter(AnswerWriter):
    """Writes a reply as a message, or as the events that build one."""

    def __init__(self, model_name: str, max_tokens: int | None) -> None:
        self._model_name = model_name
        self._max_tokens = max_tokens
        self._only_caches = max_tokens == 0  # The one token that the prefill draws is then withheld.
        self._id = f"msg_{secrets.token_hex(12)}"

    def answer(self, choices: Sequence[End], usage: Usage) -> Json:
        [end] = choices
        return self._message(whole_blocks(self._shown(end.delta)), self._stop(end, usage), usage)

    async def stream(self, events: AsyncIterator[AnswerEvent]) -> AsyncIterator[str]:
        try:
            async for event in self._message_events(events):
                yield named_event(event)
        except ApiError as error:
            yield named_event(error_body(error))

    async def _message_events(self, events: AsyncIterator[AnswerEvent]) -> AsyncIterator[Json]:
        # How much of the prompt is cached is not known yet, so the counts come with the last message_delta.
        yield {"type": "message_start", "message": self._message([], _NOT_STOPPED, Usage())}
        blocks = BlockStream()
        heartbeat = _Heartbeat()
        end = None
        async for event in events:
            if isinstance(event, Waiting):
                written = [heartbeat.next_event()]
            elif isinstance(event, Usage):
                assert end is not None
                stop = {"type": "message_delta", "delta": self._stop(end, event), "usage": self._usage(event)}
                written = [*blocks.close(), stop, {"type": "message_stop"}]
            else:
                heartbeat.restart()
                written = blocks.add(self._shown(event.delta))
                if isinstance(event, End):
                    end = event
            for message_event in written:
                yield message_event

    def _shown(self, delta: Delta) -> Delta:
        return Delta() if self._only_caches else delta

    def _message(self, content: list[Json], stop: Json, usage: Usage) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": content,
            **stop,
            "usage": self._usage(usage),
        }

    def _stop(self, end: End, usage: Usage) -> Json:
        """The fields that say why the reply has ended."""
        reason = self._stop_reason(end, usage)
        return {"stop_reason": reason, "stop_sequence": end.stop_string if reason == "stop_sequence" else None}

    def _stop_reason(self, end: End, usage: Usage) -> str:
        if self._only_caches:
            return "max_tokens"
        if end.finish_reason == "tool_calls":
            return "tool_use"
        if end.stop_string is not None:
            return "stop_sequence"
        if end.finish_reason == "stop":
            return "end_turn"
        if self._max_tokens is not None and usage.completion_tokens >= self._max_tokens:
            return "max_tokens"
        return "model_context_window_exceeded"

    def _usage(self, usage: Usage) -> Json:
        """Anthropic's counts, in which the three kinds of input tokens add up to the prompt."""
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": 0 if self._only_caches else usage.completion_tokens,
        }


class _Heartbeat:
    """Makes the events that keep a client waiting. None of them adds anything to the message."""

    def __init__(self) -> None:
        self._silent_since = time.monotonic()

    def restart(self) -> None:
        """Notes that the client has had an event other than a ping."""
        self._silent_since = time.monotonic()

    def next_event(self) -> Json:
        """A ping, or after a long run of those a message_delta that changes nothing."""
        if time.monotonic() - self._silent_since < MAX_PINGING_S:
            return {"type": "ping"}
        self.restart()
        return {"type": "message_delta", "delta": _NOT_STOPPED, "usage": {"output_tokens": 0}}


def error_body(error: ApiError) -> Json:
    """Writes an error in Anthropic's format."""
    written: Json = {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": error.message}
    if error.limit is not None:
        written["message"] = _overflow_message(error.tokens, error.limit)
    if error.field == "thread":  # At this code, Anthropic's SDKs send the whole history instead.
        written["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": written}


def _overflow_message(tokens: int | None, limit: int) -> str:
    """The error for a prompt past the context. Its first sentence has the words at which Claude Code compacts."""
    remedy = "Shorten it, or start the server with a larger --max-length."
    if tokens is None:
        return f"prompt is too long: {limit + 1} tokens > {limit} maximum. The rest was not counted. {remedy}"
    return f"prompt is too long: {tokens} tokens > {limit} maximum. {remedy}"


def _read_user(fields: Json) -> object:
    """Whom a request is made for. An id that names a session counts as none, or no two sessions would share a prompt."""
    metadata = fields.get("metadata", {})
    if not isinstance(metadata, dict):
        raise FieldError("metadata", 'metadata must be an object, such as {"user_id": "..."}.')
    user = metadata.get("user_id")
    if isinstance(user, str) and _SESSION_IN_USER_ID.search(user):
        return None
    return user


def _read(post: Post) -> ApiRequest:
    body = read_messages_body(post.fields, post.defaults, post.ignored)
    max_tokens = post.fields.get("max_tokens", body.settings.max_new_tokens)
    return ApiRequest(
        body=body,
        stream=read_switch(post.fields, "stream"),
        users=[_read_user(post.fields)],
        writer=MessageWriter(post.model_name, max_tokens),
    )


def _read_count(post: Post) -> Count:
    body = read_messages_body(post.fields, post.defaults, post.ignored)
    return Count(body, lambda tokens: {"input_tokens": tokens})


ENDPOINT = Endpoint("/v1/messages", _read, error_body, prompt_field="messages")
COUNT_ENDPOINT = Endpoint("/v1/messages/count_tokens", _read_count, error_body, prompt_field="messages")
