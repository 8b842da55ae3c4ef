"""Renders a chat with a harmony template, and writes those messages itself that the template would drop or alter.

gpt-oss's template keeps only the first system message and the first call of a turn. It takes words beside a call for
thinking, refuses them if there is thinking too, and makes a JSON string of each result. Harmony itself has a form for
all of these. The template also spells a call otherwise than the model does, so that the next prompt would have to compute
that call again. Each such message passes through the template as a user's, and then gets its own header.
"""

import secrets
from collections.abc import Mapping
from itertools import takewhile

from orbitquant.errors import InputError
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.chat.chat_writer import ChatWriter, check_roles, with_images
from orbitquant.runtime.text.chat.image_marks import ShownImage, without_marks
from orbitquant.runtime.text.chat.tool_messages import one_call_at_a_time, split_into_turns
from orbitquant.runtime.text.harmony.markup import (
    ANALYSIS,
    CALL,
    CHANNEL,
    COMMENTARY,
    CONSTRAIN,
    END,
    FUNCTIONS,
    MESSAGE,
    START,
)
from orbitquant.runtime.text.harmony.tool_schemas import compact_json, printable_tool
from orbitquant.runtime.text.replies.interface import ChatText
from orbitquant.runtime.text.tokens.tokenizer import Tokenizer

# These mark where the template's own markup is to be replaced. No text can spell them, as they never leave this process.
_OWN_HEADER = secrets.token_hex(16)
_END_OF_CALL = secrets.token_hex(16)


class HarmonyWriter(ChatWriter):
    """Writes chats for a model that speaks harmony."""

    # A reply's markup never comes back in its words, so a special token there is text. The template refuses some.
    defuses_every_role = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def with_instructions(self, messages: list[Json], settings: Settings) -> list[Json]:
        """Shows the answer's schema, in the section that harmony has for it. The model thinks before a grammar binds it."""
        if settings.json_schema is None:
            return messages
        section = f"# Response Formats\n\n## answer\n\n{compact_json(settings.json_schema)}"
        leading = _leading_system_messages(messages)
        return [*leading, {"role": "system", "content": section}, *messages[len(leading) :]]

    def write(
        self, messages: list[Json], images: Mapping[str, ShownImage], keywords: Json, settings: Settings
    ) -> ChatText:
        check_roles(messages)
        if settings.continue_final_message and "tool_calls" in messages[-1]:
            raise InputError("the final message has a tool call, which ends a reply. Send the call's result instead.")
        if keywords.get("enable_thinking") is False:
            keywords = {"reasoning_effort": "low"} | keywords
        if "tools" in keywords:
            keywords = keywords | {"tools": [printable_tool(tool) for tool in keywords["tools"]]}
        chat = without_marks(_for_template(messages), images, lambda role, marker: False)
        text = self._tokenizer.render(chat.messages, **keywords)
        text = text.replace(f"{START}user{MESSAGE}{_OWN_HEADER}", START)
        text = text.replace(f"{_END_OF_CALL}{END}", CALL)
        return with_images(text, chat.images)


def _for_template(messages: list[Json]) -> list[Json]:
    """The chat in messages of which the template keeps every word, but for the thinking of earlier answers."""
    leading = _leading_system_messages(messages)
    instructions = "\n\n".join(message["content"] for message in leading if message["content"])
    converted = [{"role": "system", "content": instructions}] if leading else []

    turns = split_into_turns(messages[len(leading) :])
    answers = [index for index, (first, *_) in enumerate(turns) if _is_answer(first)]
    for index, (first, *results) in enumerate(turns):
        if "tool_calls" in first:
            converted += _round(first, results, is_answered=bool(answers) and index < answers[-1])
        else:
            converted += [_single_message(message) for message in (first, *results)]
    return converted


def _leading_system_messages(messages: list[Json]) -> list[Json]:
    return list(takewhile(lambda message: message["role"] == "system", messages))


def _is_answer(message: Json) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _single_message(message: Json) -> Json:
    """A message without calls that follows the instructions."""
    if message["role"] == "system":
        return _with_header("developer", message["content"])
    if message["role"] == "tool":
        return _result(message, "unknown")
    if message["role"] == "assistant":
        answer = {"role": "assistant", "content": message["content"]}
        thinking = _thinking_of(message)
        return answer | {"thinking": thinking} if thinking else answer
    return message


def _round(message: Json, results: list[Json], *, is_answered: bool) -> list[Json]:
    """An assistant's thinking and words, and then each of its calls with that call's result."""
    converted = []
    thinking = _thinking_of(message)
    if thinking and not is_answered:  # Harmony drops the thinking once an answer has followed it.
        converted.append(_with_header(f"assistant{CHANNEL}{ANALYSIS}", thinking))
    if message["content"].strip():
        converted.append(_with_header(f"assistant{CHANNEL}{COMMENTARY}", message["content"]))

    tool_name = ""
    for each in one_call_at_a_time(message, message["tool_calls"], results):
        if each["role"] == "tool":
            converted.append(_result(each, tool_name))
        else:
            function = each["tool_calls"][0]["function"]
            tool_name = function["name"]
            converted.append(_call(tool_name, function["arguments"]))
    return converted


def _thinking_of(message: Json) -> str:
    thinking = message.get("reasoning_content") or message.get("thinking") or ""
    return check_text("the thinking of a message", thinking)


def _call(tool_name: str, arguments: Json | str) -> Json:
    """A call as the model usually spells it. Arguments that are no JSON object stay as they came."""
    header = f"assistant{CHANNEL}{COMMENTARY} to={FUNCTIONS}{tool_name} {CONSTRAIN}json"
    content = arguments if isinstance(arguments, str) else compact_json(arguments)
    return _with_header(header, f"{content}{_END_OF_CALL}")


def _result(message: Json, default_name: str) -> Json:
    name = message.get("name", default_name)
    return _with_header(f"{FUNCTIONS}{name} to=assistant{CHANNEL}{COMMENTARY}", message["content"])


def _with_header(header: str, content: str) -> Json:
    """A message that the template takes for a user's, and that has this header in the finished text."""
    return {"role": "user", "content": f"{_OWN_HEADER}{header}{MESSAGE}{content}"}
