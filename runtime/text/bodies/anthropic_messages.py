"""Reads a system prompt and messages in Anthropic's form, and converts them to the form that chat templates take."""

import re
import reprlib
from dataclasses import dataclass
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.support.checks import check_choice, check_text
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.anthropic_tools import Tools
from orbitquant.runtime.text.bodies.fields import read_switch
from orbitquant.runtime.text.bodies.images import UNFETCHED_IMAGE_NOTE, Content, Piece, as_content
from orbitquant.runtime.text.bodies.openai_messages import check_message_list
from orbitquant.runtime.text.chat.data_urls import InlineImage

# Claude Code opens its system prompt with this line. It differs between conversations, which would share no prefix.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


@dataclass(frozen=True)
class _Block:
    """A content block, and the words by which an error points to it."""

    kind: str
    fields: Json
    place: str

    def string(self, key: str) -> str:
        """The value of a field that must be a string."""
        return check_text(f"the {key} of {self.place}", self.fields.get(key))


@dataclass(frozen=True)
class _Turn:
    """The blocks of a message, or of several in a row that have the same role."""

    role: str
    blocks: list[_Block]


def read_system(system: object) -> list[Json]:
    """The system prompt as a list of one message, or of none if it is empty."""
    return _system_messages(_read_blocks(system, "system"))


def read_conversation(messages: object, tools: Tools) -> list[Json]:
    """Checks and converts messages. Each deferred tool that a result refers to is loaded in `tools`."""
    converted: list[Json] = []
    calls: list[Json] = []  # Those of the assistant's latest turn.
    for turn in _read_turns(check_message_list(messages)):
        if turn.role == "system":
            converted += _system_messages(turn.blocks)
        elif turn.role == "user":
            converted += _user_messages(turn.blocks, calls, tools)
        else:
            message = _assistant_message(turn.blocks, tools)
            calls = message.get("tool_calls", [])
            converted.append(message)
    return converted


def _read_turns(messages: list[Any]) -> list[_Turn]:
    turns: list[_Turn] = []
    for number, message in enumerate(messages, 1):
        place = f"message {number}"
        if not isinstance(message, dict):
            raise InputError(f"{place} must be an object with a role and a content.")
        role = message.get("role")
        check_choice(f"the role of {place}", role, ("user", "assistant", "system"))
        if role == "system" and not _is_shown(message, messages[number:]):
            continue
        blocks = _read_blocks(message.get("content"), place)
        if turns and turns[-1].role == role:
            turns[-1].blocks.extend(blocks)
        else:
            turns.append(_Turn(message["role"], blocks))
    return turns


def _is_shown(system_message: Json, later_messages: list[Any]) -> bool:
    """Whether the model is to see a system message. One may hold only settings, or last only for one user's turn."""
    if system_message.get("content") is None:
        return False
    if system_message.get("clear_at") != "next_user_message":
        return True
    return not any(isinstance(message, dict) and message.get("role") == "user" for message in later_messages)


def _read_blocks(content: object, place: str) -> list[_Block]:
    """The blocks of a content. A string is one text block, so both spellings give the same tokens."""
    if isinstance(content, str):
        return [_Block("text", {"text": content}, place)]
    if not isinstance(content, list):
        raise InputError(f"the content of {place} must be a string or a list of blocks.")
    blocks = []
    for number, fields in enumerate(content, 1):
        block_place = f"block {number} of {place}"
        if not isinstance(fields, dict) or not isinstance(fields.get("type"), str):
            raise InputError(f'{block_place} must be an object with a type, such as {{"type": "text", "text": ...}}.')
        blocks.append(_Block(fields["type"], fields, block_place))
    return blocks


def _system_messages(blocks: list[_Block]) -> list[Json]:
    text = _joined([_BILLING_LINE.sub("", _read_text(block)) for block in blocks])
    if not text:
        return []
    return [{"role": "system", "content": text}]


def _user_messages(blocks: list[_Block], calls: list[Json], tools: Tools) -> list[Json]:
    """A message for each tool result, and then one with the user's own words and images."""
    results = [_result_message(block, tools) for block in blocks if block.kind == "tool_result"]
    # Most chat templates print no ids, so the model pairs results with calls by their order.
    positions = {call["id"]: position for position, call in enumerate(calls)}
    results.sort(key=lambda result: positions.get(result["tool_call_id"], len(calls)))

    content = _as_content([_read_users_block(block) for block in blocks if block.kind != "tool_result"])
    if results and not content:
        return results
    return [*results, {"role": "user", "content": content}]


def _read_users_block(block: _Block) -> Piece:
    if block.kind != "image":
        return _read_text(block)
    image = _inline_image(block)
    if image is None:
        raise InputError(
            f"{block.place} is an image without its data, and no address or file id is followed. "
            'Give it the source {"type": "base64", "media_type": ..., "data": ...}.'
        )
    return image


def _inline_image(block: _Block) -> InlineImage | None:
    """The image of an image block, or None if the block does not hold its data."""
    source = block.fields.get("source")
    if isinstance(source, dict) and source.get("type") == "base64" and isinstance(source.get("data"), str):
        return InlineImage(source["data"], block.place)
    return None


def _result_message(result: _Block, tools: Tools) -> Json:
    pieces: list[Piece] = []
    for block in _read_blocks(result.fields.get("content") or "", result.place):
        if block.kind == "tool_reference":
            pieces.append(tools.load(block.string("tool_name")))
        elif _is_text(block):
            pieces.append(_read_text(block))
        elif block.kind == "image":
            pieces.append(_inline_image(block) or UNFETCHED_IMAGE_NOTE)
        else:  # A refusal would end an agent's session, since the result stays in its history.
            pieces.append(f"[The tool's {block.kind} is left out here, because you cannot read it.]")
    content = _as_content(pieces)
    if read_switch(result.fields, "is_error") or result.fields.get("status") == "failed":
        content = f"Error: {content}" if isinstance(content, str) else _as_content(["Error:", *pieces])
    return {"role": "tool", "content": content, "tool_call_id": result.string("tool_use_id")}


def _assistant_message(blocks: list[_Block], tools: Tools) -> Json:
    texts = []
    thoughts = []
    calls = []
    for block in blocks:
        if block.kind == "thinking":
            thoughts.append(block.string("thinking"))
        elif block.kind == "tool_use":
            calls.append(_read_call(block, tools))
        elif not _is_anthropics_own(block):
            texts.append(_read_text(block))

    # A reply's blocks are pieces of one text, which a call or a citation has split.
    message: Json = {"role": "assistant", "content": "".join(texts)}
    if any(thoughts):
        message["reasoning_content"] = "".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return message


def _read_call(block: _Block, tools: Tools) -> Json:
    arguments = block.fields.get("input")
    if not isinstance(arguments, dict):
        raise InputError(f"the input of {block.place} must be an object.")
    name = block.string("name")
    function = {"name": name, "arguments": tools.as_written(name, arguments)}
    return {"id": block.string("id"), "type": "function", "function": function}


def _is_anthropics_own(block: _Block) -> bool:
    """Whether a block holds encrypted thinking, or the work of a tool that Anthropic's servers ran."""
    return block.kind in ("redacted_thinking", "server_tool_use", "mcp_tool_use") or block.kind.endswith("_tool_result")


def _is_text(block: _Block) -> bool:
    if block.kind == "document":
        source = block.fields.get("source")
        return isinstance(source, dict) and source.get("type") == "text"
    return block.kind in ("text", "search_result")


def _read_text(block: _Block) -> str:
    """The text of a text block, or of a plain document or a search result under its heading. Others are refused."""
    if not _is_text(block):
        raise InputError(
            f"{block.place} has the type {reprlib.repr(block.kind)}, which is not read there. "
            "Leave it out, or send its content as text."
        )
    if block.kind == "text":
        return block.string("text")
    if block.kind == "document":
        heading = [block.string(key) for key in ("title", "context") if block.fields.get(key)]
        return _joined([*heading, check_text(f"the data of {block.place}", block.fields["source"].get("data"))])
    passages = [_read_text(passage) for passage in _read_blocks(block.fields.get("content"), block.place)]
    return _joined([block.string("title"), block.string("source"), *passages])


def _as_content(pieces: list[Piece]) -> Content:
    return as_content([piece for piece in pieces if piece])


def _joined(texts: list[str]) -> str:
    return "\n".join(text for text in texts if text)
