"""What passes between a protocol and the rest of the server.

A protocol's `Endpoint` reads a `Post` into a request. The server runs an `ApiRequest` and reports on it in
`AnswerEvent`s, which the protocol's `AnswerWriter` puts into the client's format. The other kinds of request have one
result, from which their `answer` writes the response.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from orbitquant.runtime.serve.errors import ApiError
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.body import Body
from orbitquant.runtime.text.bodies.fields import IgnoredFields
from orbitquant.runtime.text.prompts import Prompter
from orbitquant.runtime.text.replies.reply import Delta


@dataclass(frozen=True)
class Output:
    """More of a choice: any of text, reasoning, tool calls and log-probabilities."""

    choice: int  # Choices are numbered from 0, and those of one prompt are adjacent.
    delta: Delta


@dataclass(frozen=True)
class End:
    """The last event of a choice, with whatever of the choice no earlier event has had."""

    choice: int
    delta: Delta
    finish_reason: str  # "stop", "length" or "tool_calls"
    stop_string: str | None = None  # The request's stop string that has ended the choice, if one has.


@dataclass
class Usage:
    """The tokens that a request has taken. It is the last event, once all choices have ended."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # Those of the prompt's tokens that were not computed again.
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # Those of the completion's tokens that were thinking.


@dataclass(frozen=True)
class Waiting:
    """A stream has had nothing to report for some seconds, as during queueing, loading or prefill.

    It may come between any two events. A writer turns it into its protocol's heartbeat.
    """


AnswerEvent = Output | End | Usage | Waiting


def named_event(event: Json) -> str:
    """A server-sent event that is named by its `type`."""
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


class AnswerWriter(ABC):
    """Writes the answer to one request in a protocol's format."""

    @abstractmethod
    def answer(self, choices: Sequence[End], usage: Usage) -> Json:
        """Writes an answer that is not streamed. Each choice comes whole, in one event."""

    @abstractmethod
    def stream(self, events: AsyncIterator[AnswerEvent]) -> AsyncIterator[str]:
        """Yields server-sent events, each of which goes out at once.

        The request runs as `events` is read. If it fails, `events` raises ApiError, which the writer must report
        within the stream, since the HTTP status has been sent.
        """


@dataclass(frozen=True)
class Post:
    """A parsed body, and the name of the model that it is addressed to. That model need not be loaded."""

    fields: Json
    size_bytes: int  # Without its images.
    model_name: str
    ignored: IgnoredFields  # The protocol adds the fields that it does not know.
    defaults: Settings  # The server's sampling flags, from which the body's settings start.


@dataclass(frozen=True)
class ApiRequest:
    """A checked request to generate, in terms that are the same for all protocols."""

    body: Body
    stream: bool
    users: Sequence[object]  # Whom the client says that it asks for. Different users share no cached prompt.
    writer: AnswerWriter


@dataclass(frozen=True)
class EmbeddingRequest:
    """A request for a vector of each text, or of each list of ids."""

    inputs: list[str | list[int]]
    dimensions: int | None
    answer: Callable[[Tensor, int], Json]  # Takes the vectors, [inputs, dimensions], and the inputs' count of tokens.


@dataclass(frozen=True)
class Count:
    """A request for the number of tokens in a body's prompt, which may be past the context. It loads no weights."""

    body: Body
    answer: Callable[[int], Json]


@dataclass(frozen=True)
class Tokenization:
    """A request that a text model's tokenizer and chat template can answer. It loads no weights."""

    answer: Callable[[Prompter, int], Json]  # Takes the model's prompter and its max_length, off the event loop.


AnyRequest = ApiRequest | EmbeddingRequest | Count | Tokenization


@dataclass(frozen=True)
class Endpoint:
    """A route that takes a POST, and the protocol that is spoken there."""

    path: str
    read: Callable[[Post], AnyRequest]  # Runs off the event loop, and raises InputError for a bad body.
    error_body: Callable[[ApiError], Json]
    prompt_field: str  # The field that an error names if the prompt is too long.
