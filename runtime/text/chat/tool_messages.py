"""Rewrites tools, calls and results for a chat template that would refuse or drop them."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Sequence

from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.chat.template_probes import TemplateProbe
from orbitquant.runtime.text.replies.call_syntax import JSON_LIST, CallSyntax

# Of the wordings tried on SmolLM2-1.7B, these did best. With any milder last words it repeats its calls for ever.
_TOOL_LIST = """\
You have access to these tools:
<tools>{tools}</tools>

To use tools, your output MUST have this format, with one entry for each call:
{example}
If no tool fits, or once the results are there, answer in plain words."""
_AFTER_RESULTS = "Now answer my question in plain words, using these results."
_EXAMPLE_CALL = {"name": "function_name", "arguments": {"argument_name": "value"}}
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")  # The only kind that Mistral's models know.


def with_tool_list(messages: list[Json], tools: Sequence[Json]) -> list[Json]:
    """Describes the tools in the system message, and asks for calls in the syntax JSON_LIST."""
    listed = json.dumps(list(tools), ensure_ascii=False)
    text = _TOOL_LIST.format(tools=listed, example=JSON_LIST.write([_EXAMPLE_CALL]))
    first = messages[0]
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def completed_tool(tool: Json) -> Json:
    """A tool with the optional fields filled in, since some templates take them for granted."""
    function = tool["function"]
    parameters = {"type": "object", "properties": {}} | (function.get("parameters") or {})
    description = function.get("description") or ""
    return tool | {"function": function | {"description": description, "parameters": parameters}}


def with_rounds_as_text(messages: list[Json], syntax: CallSyntax) -> list[Json]:
    """Writes each call into its assistant's words, and the results into a user's."""
    return _with_results_as_user([_with_calls_as_text(message, syntax) for message in messages])


def with_rounds_fitted(messages: list[Json], probe: TemplateProbe, syntax: CallSyntax) -> list[Json]:
    """Keeps calls and results in the template's own form, and changes only what it cannot take of them."""
    if not probe.keeps_results:
        return with_rounds_as_text(messages, syntax)
    fitted: list[Json] = []
    for first, *results in split_into_turns(messages):
        if "tool_calls" not in first:  # Any results here answer no call, and templates may drop such.
            fitted += _with_results_as_user([first, *results])
        elif probe.keeps_calls:
            fitted += _fitted_round(first, results, probe)
        else:
            fitted += [_with_calls_as_text(first, syntax), *results]
    return fitted


def split_into_turns(messages: list[Json]) -> list[list[Json]]:
    """Each message, in a list with the results that follow it."""
    turns: list[list[Json]] = []
    for message in messages:
        if turns and message["role"] == "tool":
            turns[-1].append(message)
        else:
            turns.append([message])
    return turns


def _fitted_round(message: Json, results: list[Json], probe: TemplateProbe) -> list[Json]:
    calls = message["tool_calls"]
    if not probe.keeps_text_arguments:
        calls = [call | {"function": _with_mapped_arguments(call["function"])} for call in calls]
    if not probe.takes_any_call_id:
        calls = [call | {"id": _short_id(call.get("id"), index)} for index, call in enumerate(calls)]
        results = [
            result | {"tool_call_id": _short_id(result.get("tool_call_id"), index)}
            for index, result in enumerate(results)
        ]

    fitted: list[Json] = []
    if message["content"].strip() and not probe.keeps_words_beside_calls:
        fitted.append({key: value for key, value in message.items() if key != "tool_calls"})
        message = {"role": "assistant", "content": ""}
    if probe.keeps_parallel_calls:
        return [*fitted, message | {"tool_calls": calls}, *results]
    return fitted + one_call_at_a_time(message, calls, results)


def one_call_at_a_time(message: Json, calls: list[Json], results: list[Json]) -> list[Json]:
    """A message for each call, followed by that call's result. The first message has the assistant's words."""
    waiting: dict[str | None, deque[Json]] = defaultdict(deque)
    for result in results:
        waiting[result.get("tool_call_id")].append(result)
    messages: list[Json] = []
    for call in calls:
        messages.append(message | {"tool_calls": [call]})
        message = {"role": "assistant", "content": ""}
        if waiting[call.get("id")]:
            messages.append(waiting[call.get("id")].popleft())
    return messages + [result for unpaired in waiting.values() for result in unpaired]


def _short_id(given: str | None, index: int) -> str:
    """An id of nine letters and digits. Without ids, calls and results are paired by their order in the round."""
    if given and _SHORT_ID.fullmatch(given):
        return given
    return hashlib.sha256((given or f"call {index}").encode()).hexdigest()[:9]


def _with_mapped_arguments(function: Json) -> Json:
    """Makes arguments that are no JSON object the value of one argument."""
    if isinstance(function["arguments"], str):
        return function | {"arguments": {"invalid_json": function["arguments"]}}
    return function


def _with_calls_as_text(message: Json, syntax: CallSyntax) -> Json:
    if "tool_calls" not in message:
        return message
    converted = dict(message)
    written = syntax.write([_with_mapped_arguments(call["function"]) for call in converted.pop("tool_calls")])
    converted["content"] = f"{message['content']}\n{written}" if message["content"] else written
    return converted


def _with_results_as_user(messages: list[Json]) -> list[Json]:
    """Turns each run of results into one user's message, with any words of the user's that follow it."""
    converted: list[Json] = []
    results = ""
    for message in messages:
        if message["role"] == "tool":
            results += f"Result of {message.get('name', 'the call')}: {message['content']}\n"
            continue
        if results and message["role"] == "user":
            message = message | {"content": f"{results}\n{message['content']}"}
        elif results:
            converted.append(_asking_for_an_answer(results))
        converted.append(message)
        results = ""
    if results:
        converted.append(_asking_for_an_answer(results))
    return converted


def _asking_for_an_answer(results: str) -> Json:
    return {"role": "user", "content": f"{results}\n{_AFTER_RESULTS}"}
