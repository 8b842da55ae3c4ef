"""A body of the Responses API asks the model for the same as its chat completion."""

import pytest

from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.bodies.fields import FieldError, IgnoredFields
from orbitquant.runtime.text.bodies.openai_body import read_chat_body
from orbitquant.runtime.text.bodies.responses_body import read_responses_body
from tests.text.chats import HI

IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
FILE = {"type": "input_file", "file_id": "file_1"}
GET = {"type": "function", "name": "get"}
GOALS = {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [GET, GET | {"name": "set"}]}
NOTES = {"type": "namespace", "name": "notes", "tools": [GET]}


def read(ignored=None, **fields):
    return read_responses_body({"input": "Hi"} | fields, Settings(top_k=5), ignored or IgnoredFields()).body


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def chat_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def test_the_items_of_a_reply_become_one_message_again():
    items = [
        {"type": "message", "id": "m", "role": "developer", "content": parts("input_text", "One", "Two")},
        {"role": "user", "content": "Hi"},
        {"type": "reasoning", "summary": [], "content": parts("reasoning_text", "Hm."), "encrypted_content": None},
        {"type": "message", "role": "assistant", "status": "completed", "content": parts("output_text", "Wait.")},
        {"type": "function_call", "call_id": "a", "name": "get", "namespace": "goals", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "namespace": None, "input": "é\n"},
        {"role": "assistant", "content": " More."},
        {"type": "function_call_output", "call_id": "a", "output": "None"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": parts("input_text", "Done")},
        {"type": "reasoning", "summary": parts("summary_text", "So."), "encrypted_content": "opaque"},
        {"type": "web_search_call", "id": "w"},
        {"role": "assistant", "content": "First."},
        {"role": "assistant", "content": "Second."},
    ]
    calls = [chat_call("a", "goals.get", "{}"), chat_call("b", "patch", '{"input": "é\\n"}')]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": parts("text", "One", "Two")},
        *HI,
        {"role": "assistant", "content": "Wait. More.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "None"},
        {"role": "tool", "tool_call_id": "b", "content": "Done"},
        {"role": "assistant", "content": "First.", "reasoning_content": "So."},
        {"role": "assistant", "content": "Second."},
    ]
    chat = read_chat_body({"messages": messages}, Settings(top_k=5), IgnoredFields())
    assert read(instructions="Be brief.", input=items) == chat


def test_settings_start_from_the_servers_and_take_chats_further_fields():
    schema = {"type": "integer"}
    text = {"format": {"type": "json_schema", "name": "n", "schema": schema, "strict": True}, "verbosity": "low"}
    settings = read(text=text, reasoning={"effort": "none"}, max_output_tokens=9, temperature=0, seed=3).settings
    assert (settings.json_schema, settings.strict_schema, settings.think) == (schema, True, False)
    assert (settings.max_new_tokens, settings.temperature, settings.seed, settings.top_k) == (9, 0, 3, 5)


def test_an_agents_usual_fields_change_nothing_and_cause_no_warning():
    ignored = IgnoredFields()
    usual = dict(store=False, include=["reasoning.encrypted_content"], prompt_cache_key="k", client_metadata={"a": "b"})
    assert read(ignored, **usual, reasoning={"summary": "auto"}, tools=[], tool_choice="auto") == read()
    assert ignored.names == []


def test_a_hosted_tool_is_left_out_and_named_in_the_log():
    ignored = IgnoredFields()
    assert read(ignored, tools=[{"type": "web_search"}, GET]) == read(tools=[GET])
    assert ignored.names == ["tools[].web_search"]


def test_a_namespace_prefixes_its_tools_and_is_described_once():
    functions = [tool["function"] for tool in read(tools=[GOALS, NOTES]).settings.tools]
    assert functions == [{"name": "goals.get", "description": "Goals."}, {"name": "goals.set"}, {"name": "notes.get"}]


@pytest.mark.parametrize(
    "choice, name", [(GET, "get"), (GET | {"namespace": "notes"}, "notes.get"), (GET | {"name": "set"}, "goals.set")]
)
def test_a_choice_finds_its_tool_in_any_namespace(choice, name):
    chosen = {"type": "function", "function": {"name": name}}
    assert read(tools=[GOALS, NOTES, GET], tool_choice=choice).settings.tool_choice == chosen

    allowed = {"type": "allowed_tools", "mode": "required", "tools": [choice, {"type": "web_search"}]}
    settings = read(tools=[GOALS, NOTES, GET], tool_choice=allowed).settings
    assert settings.tool_choice["allowed_tools"] == {"mode": "required", "tools": [chosen]}


def test_a_file_in_a_result_becomes_a_note():
    result = {"type": "function_call_output", "call_id": "a", "output": [*parts("input_text", "See:"), FILE]}
    [[message]] = read(input=[result]).prompts
    assert message["content"].startswith("See:\n[The tool returned a file")


@pytest.mark.parametrize(
    "fields, field, words",
    [
        ({"input": []}, "input", "one or more"),
        ({"input": [*HI, "Hi"]}, "input[1]", "must be an object"),
        ({"input": [{"role": "tool", "content": ""}]}, "input[0]", "input[0].role"),
        ({"input": [*HI, {"role": "user", "content": [FILE]}]}, "input[1]", "input[1].content[0] is a file"),
        ({"input": [{"role": "developer", "content": [IMAGE]}]}, "input[0]", "input[0].content has an image"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "Send the item itself"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "Send the item itself"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0]", "'compaction'"),
        ({"input": [{"type": "function_call", "name": "get", "arguments": "{}"}]}, "input[0]", "call_id"),
        ({"instructions": ["Be brief."]}, "instructions", "must be a string"),
        ({"messages": HI}, "messages", "as input"),
        ({"background": True}, "background", "keeps no responses"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "top_logprobs", "/v1/chat/completions"),
        ({"n": 2}, "n", "one choice"),
        ({"max_output_tokens": 0}, "max_output_tokens", "from 1"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort", "'huge'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"tools": [{"type": "function", "function": {"name": "get"}}]}, "tools", "tools[0].name"),
        ({"tools": [{"type": "shell"}]}, "tools", "as a function"),
        ({"tools": [GOALS, GET | {"name": "goals.get"}]}, "tools", "two tools"),
        ({"tools": [GOALS, NOTES], "tool_choice": GET}, "tool_choice", "namespace"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice", "'web_search'"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "no tools"),
    ],
)
def test_a_refusal_names_its_place(fields, field, words):
    with pytest.raises(FieldError) as caught:
        read(**fields)
    assert caught.value.field == field
    assert words in str(caught.value)
