"""Writes a reply's thinking, text and tool calls as the content blocks of Anthropic's Messages API."""

import json

from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.replies.reply import Delta

# Nothing checks a signature here, but some clients do not send a thinking block back if it has none.
_SIGNATURE = "unsigned"


def whole_blocks(reply: Delta) -> list[Json]:
    """The blocks of a finished reply."""
    blocks: list[Json] = []
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE})
    if reply.text:
        blocks.append({"type": "text", "text": reply.text})
    for call in reply.tool_calls:
        function = call["function"]
        blocks.append(_tool_use(call["id"], function["name"], json.loads(function["arguments"])))
    return blocks


class BlockStream:
    """Turns a reply's deltas into the events that start, extend and stop its blocks. One block is open at a time."""

    def __init__(self) -> None:
        self._index = -1  # Of the latest block.
        self._open: Json | None = None  # The open block, as it was started.

    def add(self, delta: Delta) -> list[Json]:
        """The events that carry a delta."""
        events: list[Json] = []
        if delta.reasoning:
            events += self._open_block({"type": "thinking", "thinking": "", "signature": ""})
            events.append(self._extend({"type": "thinking_delta", "thinking": delta.reasoning}))
        if delta.text:
            events += self._open_block({"type": "text", "text": ""})
            events.append(self._extend({"type": "text_delta", "text": delta.text}))
        for piece in delta.call_pieces:
            events += self._open_block(_tool_use(piece.id, piece.name, {}))
            events.append(self._extend({"type": "input_json_delta", "partial_json": piece.arguments}))
        return events

    def close(self) -> list[Json]:
        """The events that stop the open block, if there is one."""
        if self._open is None:
            return []
        events: list[Json] = []
        if self._open["type"] == "thinking":
            events.append(self._extend({"type": "signature_delta", "signature": _SIGNATURE}))
        events.append({"type": "content_block_stop", "index": self._index})
        self._open = None
        return events

    def _open_block(self, block: Json) -> list[Json]:
        """The events that make this the open block. There are none if it is open already."""
        if block == self._open:
            return []
        events = self.close()
        self._index += 1
        self._open = block
        events.append({"type": "content_block_start", "index": self._index, "content_block": block})
        return events

    def _extend(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


def _tool_use(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
