"""OpenAI's Responses API, through OpenAI's client."""

import asyncio
import json
import re

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from orbitquant.runtime.serve import exchange
from orbitquant.runtime.serve.errors import ApiError
from orbitquant.runtime.serve.protocols import responses
from orbitquant.runtime.serve.protocols.custom_input import CustomInputReader, custom_input
from orbitquant.runtime.serve.protocols.interface import Output, Post
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.bodies.fields import IgnoredFields
from orbitquant.runtime.text.replies.reply import Delta
from tests.text.chats import HI, WEATHER, chat_folder, load, script

ASK = dict(model="org/tiny", input="Hi")
THOUGHT = "<think>\nHm.\n</think>\n\n"
FORECAST = {"type": "function", **WEATHER["function"]}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "BEGIN\\n" /[^\\n]+/ "\\nEND"'},
}
NAMESPACES = [
    {"type": "namespace", "name": name, "description": f"About {name}.", "tools": [{"type": "function", "name": "get"}]}
    for name in ("goals", "notes")
]


class Pet(BaseModel):
    name: str


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return load(chat_folder(tiny(), tmp_path_factory.mktemp("chat") / "model", "hermes"))


@pytest.fixture
def say(monkeypatch, model):
    return lambda *replies: script(monkeypatch, model, *replies)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def streamed(client, **fields):
    """The events that the SDK's helper gives, once their numbers are checked."""
    with client.responses.stream(**ASK | fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def stages(events):
    """The events' names in order, with each run of deltas as one."""
    names = " ".join(event.type.removeprefix("response.") for event in events)
    return re.sub(r"(\S+\.delta)( \1)+", r"\1", names).split()


def deltas(events, name):
    return [event.delta for event in events if event.type == f"response.{name}.delta"]


def without_ids(items):
    return [{key: value for key, value in item.items() if key != "id"} for item in items]


def parsed_events(text):
    """The data of server-sent events, each of which must be named after its type."""
    events = []
    for name, data in re.findall(r"event: (.*)\ndata: (.*)\n\n", text):
        events.append(json.loads(data))
        assert events[-1]["type"] == name
    return events


def events_until(error):
    """What the route streams if the server raises this error in the middle of a reply."""

    async def server_events():
        yield Output(0, Delta("Hel"))
        raise error

    async def collect():
        post = Post({"input": "Hi"}, 0, "org/tiny", IgnoredFields(), Settings())
        return [chunk async for chunk in responses.ENDPOINT.read(post).writer.stream(server_events())]

    return parsed_events("".join(asyncio.run(collect())))


def test_a_response_has_reasoning_text_and_usage(client, say):
    say(THOUGHT + "Hello")
    ask = ASK | dict(instructions="Be brief. " * 20, metadata={"row": "7"})
    first = client.responses.create(**ask)
    assert [item.type for item in first.output] == ["reasoning", "message"]
    assert (first.output[0].content[0].text, first.output_text, first.status) == ("Hm.", "Hello", "completed")
    assert (first.metadata, first.store) == ({"row": "7"}, False)

    usage = client.responses.create(**ask).usage
    counted = client.responses.input_tokens.count(**ASK, instructions=ask["instructions"])
    assert usage.input_tokens == counted.input_tokens == usage.total_tokens - usage.output_tokens
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens - 1
    assert len("Hm.") <= usage.output_tokens_details.reasoning_tokens <= usage.output_tokens - len("Hello")


def test_a_stream_opens_fills_and_closes_one_item_after_another(client, say):
    say(THOUGHT + "Wait.\n" + call("weather", city="Oslo") + "\n" + call("patch", input='BEGIN\n"é🦩\\\nEND'))
    events = streamed(client, tools=[FORECAST, PATCH])
    assert stages(events) == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        *("output_item.added", "custom_tool_call_input.delta", "custom_tool_call_input.done", "output_item.done"),
        "completed",
    ]
    _, message, function, custom = events[-1].response.output
    assert "".join(deltas(events, "output_text")) == message.content[0].text == "Wait."
    assert "".join(deltas(events, "function_call_arguments")) == function.arguments
    assert json.loads(function.arguments) == {"city": "Oslo"}
    assert len(deltas(events, "function_call_arguments")) > 1
    assert deltas(events, "custom_tool_call_input") == list('BEGIN\n"é🦩\\\nEND') == list(custom.input)


def test_events_and_responses_fit_the_sdks_types_and_agree(http, say):
    say(THOUGHT + "Wait.\n" + call("goals.get") + "\n" + call("patch", input="BEGIN\nx\nEND"))
    ask = ASK | dict(tools=[*NAMESPACES, PATCH], seed=1)
    whole = http.post("/v1/responses", json=ask).json()
    events = parsed_events(http.post("/v1/responses", json=ask | {"stream": True}).text)
    Response.model_validate(whole)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)

    closed = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert closed == events[-1]["response"]["output"]
    assert without_ids(closed) == without_ids(whole["output"])
    assert len(closed) == 4


def test_a_call_into_a_namespace_comes_back_with_its_name_and_namespace(client, say):
    say("\n".join(call(name) for name in ("notes.get", "get", "goals.get")))
    output = client.responses.create(**ASK, tools=[*NAMESPACES, {"type": "function", "name": "get"}]).output
    assert [(item.namespace, item.name) for item in output] == [("notes", "get"), (None, "get"), ("goals", "get")]


@pytest.mark.parametrize(
    "choice, reply",
    [
        ("auto", call("patch", input="no patch")),
        ("required", "Hello"),
        ({"type": "function", "name": "weather"}, call("patch", input="BEGIN\nx\nEND")),
        ({"type": "custom", "name": "patch"}, call("weather", city="Oslo")),
    ],
)
def test_a_custom_tools_grammar_and_the_tool_choice_bind_the_model(client, say, choice, reply):
    say(reply)
    with pytest.raises(openai.APIError, match="forbids"):
        streamed(client, tools=[FORECAST, PATCH], tool_choice=choice)


def test_parse_gives_an_object_of_the_schema_and_allows_nothing_else(client, say):
    say('{"name": "Rex"}', '{"age": 3}')
    assert client.responses.parse(**ASK, text_format=Pet).output_parsed == Pet(name="Rex")
    with pytest.raises(openai.APIError, match="forbids"):
        client.responses.parse(**ASK, text_format=Pet)


def test_a_reply_sent_back_gives_the_prompt_of_the_chat_route(client, say):
    say(THOUGHT + "Wait.\n" + call("weather", city="Oslo"), THOUGHT + "Wait.\n" + call("weather", city="Oslo"), "Ok")
    ask = dict(model="org/tiny", user="history", extra_body={"seed": 1})
    message = client.chat.completions.create(messages=HI, tools=[WEATHER], **ask).choices[0].message
    output = client.responses.create(input=HI, tools=[FORECAST], **ask).output

    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Snow"}
    chat = client.chat.completions.create(messages=[*HI, message, result], tools=[WEATHER], **ask)
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Snow"}
    usage = client.responses.create(input=[*HI, *output, result], tools=[FORECAST], **ask).usage
    assert usage.input_tokens == chat.usage.prompt_tokens == usage.input_tokens_details.cached_tokens + 1


def test_an_empty_reply_is_an_empty_message(client, say):
    say("")
    [message] = streamed(client)[-1].response.output
    assert (message.type, message.content[0].text) == ("message", "")


def test_a_limit_makes_the_response_and_its_last_text_incomplete(client, say):
    say("Hello")
    last = streamed(client, max_output_tokens=3)[-1]
    assert last.type == "response.incomplete"
    for response in (last.response, client.responses.create(**ASK, max_output_tokens=3)):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.output_text, response.output[0].status) == ("Hel", "incomplete")


def test_a_call_that_is_cut_off_is_never_offered_to_be_run(client, say):
    say(call("shell", input="rm -r /tmp/" + "x" * 50))
    events = streamed(client, tools=[{"type": "custom", "name": "shell"}], max_output_tokens=60)
    assert "".join(deltas(events, "custom_tool_call_input")).startswith("rm -r /")
    assert stages(events)[2:] == ["output_item.added", "custom_tool_call_input.delta", "incomplete"]
    assert events[-1].response.output == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields, code, param",
    [
        ({"input": "a" * 3000}, "context_length_exceeded", "input"),
        ({"previous_response_id": "resp_1"}, "previous_response_not_found", "previous_response_id"),
        ({"conversation": "conv_1"}, None, "conversation"),
    ],
)
def test_a_refusal_has_the_code_that_clients_act_on(client, fields, code, param, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(**ASK | fields, stream=stream)
    assert (caught.value.code, caught.value.param) == (code, param)


def test_a_waiting_stream_repeats_that_it_is_in_progress(client, say, resume, monkeypatch):
    monkeypatch.setattr(exchange, "HEARTBEAT_S", 0.01)
    say("Hello")
    with client.responses.stream(**ASK) as stream:
        next(event for event in stream if event.type == "response.output_text.delta")
        assert [next(stream).type for _ in range(2)] == ["response.in_progress"] * 2
        resume.set()
        [message] = stream.get_final_response().output
    assert message.content[0].text == "Hello"


@pytest.mark.parametrize(
    "error, code",
    [
        (ApiError(500, "NaN"), "server_error"),
        (ApiError(400, "a dead end"), "invalid_prompt"),
        (ApiError(400, "too long", "context_length_exceeded"), "context_length_exceeded"),
    ],
)
def test_an_error_within_a_stream_fails_the_response(error, code):
    *_, reported, failed = events_until(error)
    assert (reported["type"], reported["code"], reported["error"]["code"]) == ("error", code, code)
    assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
    assert failed["response"]["error"] == {"code": code, "message": error.message, "param": None}


@given(st.text('a"\\/u\n\x01é🦩', min_size=5), st.booleans(), st.integers(1, 7))
def test_a_custom_input_is_read_whole_however_its_arguments_are_cut(text, escapes, step):
    arguments = json.dumps({"input": text}, ensure_ascii=escapes)
    reader = CustomInputReader()
    pieces = [reader.push(arguments[start : start + step]) for start in range(0, len(arguments), step)]
    assert "".join(pieces) == custom_input(arguments) == text
