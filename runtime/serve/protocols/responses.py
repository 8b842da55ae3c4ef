"""OpenAI's Responses API: items in, and items out. The server stores neither."""

import itertools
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
from orbitquant.runtime.serve.protocols.openai_format import error_body
from orbitquant.runtime.serve.protocols.responses_items import ResponseOutput
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.fields import read_switch
from orbitquant.runtime.text.bodies.openai_body import USER_KEYS
from orbitquant.runtime.text.bodies.responses_body import ResponsesBody, read_responses_body

# A response repeats these fields of its request. Each has the value that it has if the request leaves it out.
_REPEATED_FIELDS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": {"effort": None, "summary": None},
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class ResponseWriter(AnswerWriter):
    """Writes a reply as a response, or as the numbered events that build one."""

    def __init__(self, post: Post, output: ResponseOutput) -> None:
        self._output = output
        self._status = "in_progress"
        self._sequence_numbers = itertools.count()
        self._fixed_fields = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": post.model_name,
            "store": False,
            **{key: post.fields.get(key, default) for key, default in _REPEATED_FIELDS.items()},
        }

    def answer(self, choices: Sequence[End], usage: Usage) -> Json:
        [end] = choices
        self._end(end)
        return self._response(usage=usage)

    async def stream(self, events: AsyncIterator[AnswerEvent]) -> AsyncIterator[str]:
        yield self._response_event("created") + self._response_event("in_progress")
        try:
            async for event in events:
                written = self._write(event)
                if written:
                    yield written
        except ApiError as error:
            yield self._failure_events(error)

    def _write(self, event: AnswerEvent) -> str:
        """The server-sent events for one of the server's events."""
        if isinstance(event, Waiting):
            return self._response_event("in_progress")  # Codex takes no comment for a sign of life.
        if isinstance(event, Usage):
            return self._response_event(self._status, usage=event)
        if isinstance(event, End):
            self._end(event)
        else:
            self._output.add(event.delta)
        return "".join(map(self._server_sent, self._output.take_events()))

    def _end(self, end: End) -> None:
        self._status = "incomplete" if end.finish_reason == "length" else "completed"
        self._output.add(end.delta)
        self._output.end(self._status)

    def _failure_events(self, error: ApiError) -> str:
        """Reports an error twice: OpenAI's SDKs raise only on an event with the key `error`, and Codex reads the next."""
        self._status = "failed"
        # Clients try again after a server_error, and give up after an invalid_prompt.
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        details = {"code": code, "message": error.message, "param": error.field}
        error_event = {"type": "error", **details, "error": error_body(error)["error"] | details}
        failed_event = {"type": "response.failed", "response": self._response() | {"error": details}}
        return self._server_sent(error_event) + self._server_sent(failed_event)

    def _response(self, usage: Usage | None = None) -> Json:
        """The response as it stands."""
        return self._fixed_fields | {
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._output.closed_items(),
            "usage": _usage(usage) if usage else None,
        }

    def _response_event(self, stage: str, usage: Usage | None = None) -> str:
        return self._server_sent({"type": f"response.{stage}", "response": self._response(usage)})

    def _server_sent(self, event: Json) -> str:
        return named_event(event | {"sequence_number": next(self._sequence_numbers)})


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        # OpenAI counts the writes to its cache that it charges for.
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _read_body(post: Post) -> ResponsesBody:
    if post.fields.get("previous_response_id"):
        # It is OpenAI's error for a response that has expired, on which clients send their history again.
        message = (
            "previous response not found: this server keeps no conversations. "
            "Send the whole history as input, without previous_response_id."
        )
        raise ApiError(400, message, "previous_response_not_found", "previous_response_id")
    return read_responses_body(post.fields, post.defaults, post.ignored)


def _read(post: Post) -> ApiRequest:
    asked = _read_body(post)
    return ApiRequest(
        body=asked.body,
        stream=read_switch(post.fields, "stream"),
        users=[post.fields.get(key) for key in USER_KEYS],
        writer=ResponseWriter(post, ResponseOutput(asked.tools)),
    )


def _read_count(post: Post) -> Count:
    return Count(_read_body(post).body, lambda tokens: {"object": "response.input_tokens", "input_tokens": tokens})


ENDPOINT = Endpoint("/v1/responses", _read, error_body, prompt_field="input")
COUNT_ENDPOINT = Endpoint("/v1/responses/input_tokens", _read_count, error_body, prompt_field="input")
