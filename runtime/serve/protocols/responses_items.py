"""The items of a response's output, and the stream's events that open, extend and close each of them."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from orbitquant.runtime.serve.protocols.custom_input import CustomInputReader, custom_input
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.responses_tools import ClientTool
from orbitquant.runtime.text.replies.reply import Delta


class ResponseOutput:
    """Sorts a reply's deltas into items, and collects the events that tell a stream's client of each change."""

    def __init__(self, tools: Mapping[str, ClientTool]) -> None:
        self._tools = tools
        self._items: list[_Item] = []
        self._open_words: _Words | None = None
        self._calls: dict[str, _Call] = {}  # By the id of the call.
        self._events: list[Json] = []

    def add(self, delta: Delta) -> None:
        """Adds a delta to the items, which are opened and closed as it requires."""
        if delta.reasoning:
            self._words(_Reasoning).extend(delta.reasoning)
        if delta.text:
            self._words(_Message).extend(delta.text)
        for piece in delta.call_pieces:
            self._call(piece.id, piece.name).push(piece.arguments)
        for call in delta.tool_calls:
            self._call(call["id"], call["function"]["name"]).finish(call["function"]["arguments"])

    def end(self, status: str) -> None:
        """Closes the last words with the response's status. A complete reply that says nothing is an empty message."""
        has_answered = any(not isinstance(item, _Reasoning) for item in self._items)
        if status == "completed" and not has_answered:
            self._words(_Message)
        self._close_words(status)

    def closed_items(self) -> list[Json]:
        """The output so far. A call that is cut off is never closed, since clients run every call that they get."""
        return [item.as_json() for item in self._items if item.status != "in_progress"]

    def take_events(self) -> list[Json]:
        """The events since they were last taken, without their sequence numbers."""
        events = self._events.copy()
        self._events.clear()
        return events

    def _words(self, kind: "type[_Words]") -> "_Words":
        """The open item of this kind, which is opened now if there is none."""
        if not isinstance(self._open_words, kind):
            self._close_words("completed")
            self._open_words = kind(len(self._items), self._events)
            self._open(self._open_words)
        return self._open_words

    def _call(self, call_id: str, prompt_name: str) -> "_Call":
        """The item of a call, which is opened now if the call is new."""
        if call_id not in self._calls:
            self._close_words("completed")
            tool = self._tools.get(prompt_name, ClientTool(prompt_name))
            kind = _CustomCall if tool.is_custom else _FunctionCall
            self._calls[call_id] = kind(len(self._items), self._events, call_id, tool)
            self._open(self._calls[call_id])
        return self._calls[call_id]

    def _open(self, item: "_Item") -> None:
        self._items.append(item)
        item.open()

    def _close_words(self, status: str) -> None:
        if self._open_words:
            self._open_words.close(status)
        self._open_words = None


class _Item(ABC):
    """An item of the output, which holds one growing text and appends its events to `events`."""

    TYPE: ClassVar[str]
    ID_PREFIX: ClassVar[str]
    TEXT_EVENT: ClassVar[str]  # The name of its text's events, between "response." and ".delta" or ".done".

    def __init__(self, index: int, events: list[Json]) -> None:
        self.status = "in_progress"
        self._id = f"{self.ID_PREFIX}_{secrets.token_hex(12)}"
        self._index = index
        self._events = events
        self._text = ""

    @abstractmethod
    def _own_fields(self) -> Json:
        """The item's fields besides its id, type and status."""

    def as_json(self) -> Json:
        return {"id": self._id, "type": self.TYPE, "status": self.status, **self._own_fields()}

    def open(self) -> None:
        self._report_item("added")

    def extend(self, text: str) -> None:
        if text:
            self._text += text
            self._report_text("delta", {"delta": text})

    def close(self, status: str) -> None:
        self.status = status
        self._report_item("done")

    def _report_item(self, stage: str) -> None:
        event = {"type": f"response.output_item.{stage}", "output_index": self._index, "item": self.as_json()}
        self._events.append(event)

    def _report_text(self, stage: str, fields: Json) -> None:
        self._report(f"{self.TEXT_EVENT}.{stage}", fields)

    def _report(self, name: str, fields: Json) -> None:
        self._events.append({"type": f"response.{name}", "item_id": self._id, "output_index": self._index, **fields})


class _Words(_Item):
    """An item whose text is the one part of its content."""

    @abstractmethod
    def _part(self) -> Json:
        """The part, with the text so far."""

    def open(self) -> None:
        super().open()
        self._report("content_part.added", {"content_index": 0, "part": self._part()})

    def close(self, status: str) -> None:
        self._report_text("done", {"text": self._text})
        self._report("content_part.done", {"content_index": 0, "part": self._part()})
        super().close(status)

    def _content(self) -> list[Json]:
        """The item's content. An item is opened without its part, which clients append on the next event."""
        if self.status == "in_progress":
            return []
        return [self._part()]

    def _report_text(self, stage: str, fields: Json) -> None:
        super()._report_text(stage, {"content_index": 0, **fields})


class _Reasoning(_Words):
    TYPE = "reasoning"
    ID_PREFIX = "rs"
    TEXT_EVENT = "reasoning_text"

    def _own_fields(self) -> Json:
        return {"summary": [], "content": self._content()}

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self._text}


class _Message(_Words):
    TYPE = "message"
    ID_PREFIX = "msg"
    TEXT_EVENT = "output_text"

    def _own_fields(self) -> Json:
        return {"role": "assistant", "content": self._content()}

    def _part(self) -> Json:
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": []}

    def _report_text(self, stage: str, fields: Json) -> None:
        super()._report_text(stage, {**fields, "logprobs": []})


class _Call(_Item):
    """The call of a tool, whose text is what the tool gets."""

    TEXT_KEY: ClassVar[str]

    def __init__(self, index: int, events: list[Json], call_id: str, tool: ClientTool) -> None:
        super().__init__(index, events)
        self._call_id = call_id
        self._tool = tool

    @abstractmethod
    def push(self, arguments: str) -> None:
        """Takes a piece of the arguments, as the model writes them."""

    @abstractmethod
    def _whole_text(self, arguments: str) -> str:
        """The text of a finished call with these arguments."""

    def finish(self, arguments: str) -> None:
        """Adds whatever of the finished call no piece has had, and closes the item."""
        self.extend(self._whole_text(arguments)[len(self._text) :])
        self._report_text("done", {"name": self._tool.name, self.TEXT_KEY: self._text})
        self.close("completed")

    def _own_fields(self) -> Json:
        fields = {"call_id": self._call_id, "name": self._tool.name, self.TEXT_KEY: self._text}
        if self._tool.namespace:
            fields["namespace"] = self._tool.namespace
        return fields


class _FunctionCall(_Call):
    TYPE = "function_call"
    ID_PREFIX = "fc"
    TEXT_EVENT = "function_call_arguments"
    TEXT_KEY = "arguments"

    def push(self, arguments: str) -> None:
        self.extend(arguments)

    def _whole_text(self, arguments: str) -> str:
        return arguments


class _CustomCall(_Call):
    TYPE = "custom_tool_call"
    ID_PREFIX = "ctc"
    TEXT_EVENT = "custom_tool_call_input"
    TEXT_KEY = "input"

    def __init__(self, index: int, events: list[Json], call_id: str, tool: ClientTool) -> None:
        super().__init__(index, events, call_id, tool)
        self._reader = CustomInputReader()

    def push(self, arguments: str) -> None:
        self.extend(self._reader.push(arguments))

    def _whole_text(self, arguments: str) -> str:
        return custom_input(arguments)
