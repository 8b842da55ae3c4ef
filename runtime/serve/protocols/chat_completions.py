"""OpenAI's chat completions: messages in, and an assistant's message out."""

from collections import Counter
from collections.abc import AsyncIterator

from orbitquant.runtime.serve.protocols.interface import AnswerEvent, ApiRequest, Endpoint, Post
from orbitquant.runtime.serve.protocols.openai_format import ChoicesWriter, error_body, read_request, server_sent
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.body import Body
from orbitquant.runtime.text.bodies.openai_body import CHAT_ROUTE, read_chat_body
from orbitquant.runtime.text.replies.reply import CallPiece, Delta


class ChatWriter(ChoicesWriter):
    """Writes each choice as a message, or as the deltas of one."""

    ID_PREFIX = "chatcmpl"
    ANSWER_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, model_name: str, body: Body, *, include_usage: bool) -> None:
        super().__init__(model_name, body, include_usage=include_usage)
        self._calls_begun = Counter[int]()  # By choice.

    async def stream(self, events: AsyncIterator[AnswerEvent]) -> AsyncIterator[str]:
        role = {"delta": {"role": "assistant", "content": ""}}
        yield "".join(server_sent(self._chunk(choice, role)) for choice in range(self._body.choices))
        async for chunk in super().stream(events):
            yield chunk

    def whole_content(self, whole: Delta) -> Json:
        message: Json = {"role": "assistant", "content": whole.text, "refusal": None}
        if whole.reasoning:
            message["reasoning_content"] = whole.reasoning
        if whole.tool_calls:
            message["content"] = whole.text or None
            message["tool_calls"] = whole.tool_calls
        return {"message": message}

    def chunk_content(self, choice: int, delta: Delta) -> Json:
        written: Json = {}
        if delta.text:
            written["content"] = delta.text
        if delta.reasoning:
            written["reasoning_content"] = delta.reasoning
        if delta.call_pieces:
            written["tool_calls"] = [self._call_delta(choice, piece) for piece in delta.call_pieces]
        return {"delta": written}

    def _call_delta(self, choice: int, piece: CallPiece) -> Json:
        """A piece of a call. Clients join all the strings that they get, so only the first has the id and the name."""
        if piece.index < self._calls_begun[choice]:
            return {"index": piece.index, "function": {"arguments": piece.arguments}}
        self._calls_begun[choice] += 1
        function = {"name": piece.name, "arguments": piece.arguments}
        return {"index": piece.index, "id": piece.id, "type": "function", "function": function}

    def logprobs(self, choice: int, entries: list[Json]) -> Json:
        content = []
        for entry in entries:
            alternatives = [_without_id(alternative) for alternative in entry["top_logprobs"]]
            content.append(_without_id(entry) | {"top_logprobs": alternatives})
        return {"content": content, "refusal": None}


def _without_id(entry: Json) -> Json:
    return {"token": entry["token"], "logprob": entry["logprob"], "bytes": entry["bytes"]}


def _read(post: Post) -> ApiRequest:
    body = read_chat_body(post.fields, post.defaults, post.ignored)
    return read_request(post, body, ChatWriter)


ENDPOINT = Endpoint(CHAT_ROUTE, _read, error_body, prompt_field="messages")
