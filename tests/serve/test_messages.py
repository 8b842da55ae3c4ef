"""Anthropic's Messages API, through Anthropic's client."""

import json
import re

import anthropic
import pytest
from pydantic import BaseModel

from orbitquant.runtime.serve import exchange
from orbitquant.runtime.serve.access import Access
from orbitquant.runtime.serve.errors import ApiError
from orbitquant.runtime.serve.protocols import messages
from orbitquant.runtime.text.bodies.fields import MAX_REQUEST_BYTES
from tests.serve.conftest import serving
from tests.text.chats import CLOCK, HI, WEATHER, chat_folder, load, script
from tests.text.test_anthropic_bodies import anthropic_tool

MAX_LENGTH = 768
ASK = dict(model="org/tiny", max_tokens=200)
TOOLS = [anthropic_tool(WEATHER), anthropic_tool(CLOCK)]
WEATHER_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
CLOCK_CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return load(chat_folder(tiny(), tmp_path_factory.mktemp("chat") / "model", "hermes"), max_length=MAX_LENGTH)


@pytest.fixture(scope="module")
def url(model):
    with serving(model, 0, access=Access(api_keys=["ann", "bob"])) as address:
        yield address


@pytest.fixture(scope="module")
def client(url):
    """A client that also checks each answer and event against the SDK's types."""
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    options = dict(api_key="ann", max_retries=0, http_client=direct, _strict_response_validation=True)
    with anthropic.Anthropic(base_url=url, **options) as client:
        yield client


def whole_and_streamed(client, **keys):
    with client.messages.stream(**ASK | keys) as stream:
        streamed = stream.get_final_message()
    return [client.messages.create(**ASK | keys), streamed]


def input_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_thinking_text_and_calls_are_blocks(client, model, monkeypatch):
    script(monkeypatch, model, f"<think>\nHm.\n</think>\n\nWait.\n{WEATHER_CALL}\n{CLOCK_CALL}")
    for message in whole_and_streamed(client, messages=HI, tools=TOOLS, thinking={"type": "adaptive"}):
        thinking, text, weather, clock = message.content
        assert thinking.thinking == "Hm."
        assert thinking.signature
        assert text.text.strip() == "Wait."
        assert (weather.name, weather.input) == ("weather", {"city": "Oslo"})
        assert (clock.name, clock.input) == ("clock", {})
        assert weather.id != clock.id
        assert message.stop_reason == "tool_use"


def test_a_call_streams_as_it_is_written_and_one_that_is_cut_off_asks_for_no_result(client, model, monkeypatch):
    script(monkeypatch, model, WEATHER_CALL)
    ask = ASK | dict(messages=HI, tools=TOOLS, max_tokens=48)
    with client.messages.stream(**ask) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        assert stream.get_final_message().stop_reason == "max_tokens"
    assert len(pieces) > 1
    assert '{"city": "Oslo"}'.startswith("".join(pieces))

    message = client.messages.create(**ask)
    assert message.stop_reason == "max_tokens"
    assert "tool_use" not in [block.type for block in message.content]


@pytest.mark.parametrize(
    "keys, text, reason, sequence",
    [
        ({}, "One, two.", "end_turn", None),
        ({"stop_sequences": ["two", ","]}, "One", "stop_sequence", ","),
        ({"max_tokens": 2}, "On", "max_tokens", None),
        ({"max_tokens": 0}, "", "max_tokens", None),
    ],
)
def test_stop_reasons(client, model, monkeypatch, keys, text, reason, sequence):
    script(monkeypatch, model, "One, two.")
    for message in whole_and_streamed(client, messages=HI, **keys):
        assert "".join(block.text for block in message.content) == text
        assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_a_reply_that_fills_the_context_says_so(client, model, monkeypatch):
    script(monkeypatch, model, "One, two.")
    used = client.messages.count_tokens(model="org/tiny", messages=HI).input_tokens
    filling = [{"role": "user", "content": "Hi" + "i" * (MAX_LENGTH - used - 3)}]
    message = client.messages.create(messages=filling, **ASK)
    assert (message.stop_reason, message.usage.output_tokens) == ("model_context_window_exceeded", 3)


def test_a_final_assistants_message_is_continued(client, model):
    begun = [*HI, {"role": "assistant", "content": "Well"}]
    expected = model.generate(begun, continue_final_message=True, think=False, seed=1, max_new_tokens=8)
    message = client.messages.create(model="org/tiny", messages=begun, max_tokens=8, extra_body={"seed": 1})
    assert message.content[0].text == expected.text
    assert input_tokens(message.usage) == expected.prompt_tokens


def test_thinking_may_be_asked_of_a_model_that_cannot_think(client, model, monkeypatch):
    script(monkeypatch, model, "Yes.")
    monkeypatch.setattr(model.prompter.chat_format.replies, "thinks", False)
    message = client.messages.create(messages=HI, thinking={"type": "adaptive"}, output_config={"effort": "max"}, **ASK)
    assert [block.text for block in message.content] == ["Yes."]


def test_parse_and_its_stream_give_the_same_object(client):
    class Verdict(BaseModel):
        is_fine: bool

    ask = ASK | dict(messages=HI, output_format=Verdict, extra_body={"seed": 1})
    parsed = client.messages.parse(**ask).parsed_output
    assert isinstance(parsed, Verdict)
    with client.messages.stream(**ask) as stream:
        assert stream.get_final_message().parsed_output == parsed


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_sends_its_whole_history_once_its_thread_is_refused(client, model, monkeypatch, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        return f"Snow in {city}"

    script(monkeypatch, model, WEATHER_CALL, "It snows.")
    chats = []
    render = model.prompter.chat_format.render

    def recording(chat, settings):
        chats.append([message["content"] for message in chat])
        return render(chat, settings)

    monkeypatch.setattr(model.prompter.chat_format, "render", recording)
    final = client.beta.messages.tool_runner(messages=HI, tools=[weather], stream=stream, **ASK).until_done()
    assert final.content[0].text == "It snows."
    assert chats[-1] == ["Hi", "", "Snow in Oslo"]


def test_a_thread_is_never_ignored(client):
    thread = {"type": "continue", "previous_message_id": "msg_1"}
    with pytest.raises(anthropic.BadRequestError, match="thread_unsupported_request"):
        client.beta.messages.create(messages=HI, thread=thread, **ASK)


def test_usage_counts_each_token_of_the_prompt_once(client, model, monkeypatch):
    script(monkeypatch, model, "Yes.")
    prompt = dict(messages=HI, system="Count me in.", tools=TOOLS)
    counted = client.messages.count_tokens(model="org/tiny", **prompt).input_tokens
    client.messages.create(**ASK | prompt | {"max_tokens": 0})
    for message in whole_and_streamed(client, **prompt):
        assert input_tokens(message.usage) == counted
        assert message.usage.cache_read_input_tokens == counted - 1
        assert message.usage.output_tokens == 4


def test_sessions_share_their_system_prompt_but_keys_and_users_do_not(client):
    instructions = "These are the secret instructions."

    def reuses(number, user_id, **headers):
        system = f"x-anthropic-billing-header: cc_version=2.1.0.{number};\n{instructions}"
        ask = dict(system=system, messages=[{"role": "user", "content": f"Task {number}"}], max_tokens=1)
        message = client.messages.create(metadata={"user_id": user_id}, extra_headers=headers, **ASK | ask)
        return message.usage.cache_read_input_tokens > len(instructions)

    def session(number):
        return json.dumps({"device_id": "d", "session_id": f"s{number}"})

    assert not reuses(1, session(1))
    assert reuses(2, session(2))
    assert reuses(3, session(3), **{"Authorization": anthropic.omit, "x-api-key": "ann"})
    assert not reuses(4, session(1), Authorization="Bearer bob")
    assert not reuses(5, "carl")
    assert not reuses(6, "dora")
    assert reuses(7, "carl")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("characters", [MAX_LENGTH, 200 * MAX_LENGTH], ids=["counted", "unread"])
def test_an_overflow_has_the_words_that_start_compaction(client, stream, characters):
    with pytest.raises(anthropic.BadRequestError) as caught:
        client.messages.create(messages=[{"role": "user", "content": "a" * characters}], stream=stream, **ASK)
    error = caught.value.body["error"]
    numbers = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"])
    assert error["type"] == "invalid_request_error"
    assert int(numbers[1]) > int(numbers[2]) == MAX_LENGTH - 1


def test_tokens_are_counted_past_the_context(client):
    counted = client.messages.count_tokens(model="org/tiny", messages=[{"role": "user", "content": "a" * 2000}])
    assert counted.input_tokens > 2000


@pytest.mark.parametrize("route", ["create", "count_tokens"])
@pytest.mark.parametrize(
    "keys, status, kind",
    [
        ({"extra_headers": {"Authorization": anthropic.omit, "x-api-key": "eve"}}, 401, "authentication_error"),
        ({"extra_headers": {"Origin": "http://page.test"}}, 403, "permission_error"),
        ({"model": "other"}, 404, "not_found_error"),
        ({"messages": []}, 400, "invalid_request_error"),
    ],
)
def test_refusals_have_anthropics_format(client, route, keys, status, kind):
    ask = {"model": "org/tiny", "messages": HI}
    if route == "create":
        ask["max_tokens"] = 1
    with pytest.raises(anthropic.APIStatusError) as caught:
        getattr(client.messages, route)(**ask | keys)
    assert caught.value.status_code == status
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == kind


def test_a_body_above_32_mib_is_too_large(http):
    body = b"{}".ljust(MAX_REQUEST_BYTES + 1)
    response = http.post("/v1/messages", content=body, headers={"x-api-key": "ann"})
    assert response.status_code == 413
    assert response.json()["error"]["type"] == "request_too_large"
    assert "32 MiB" in response.json()["error"]["message"]


def test_a_full_queue_has_anthropics_error_type():
    assert messages.error_body(ApiError(429, "the server is full."))["error"]["type"] == "rate_limit_error"


def test_a_failure_within_a_stream_is_an_error_event(client, model, monkeypatch):
    script(monkeypatch, model, "No call.")
    stream = client.messages.create(messages=HI, tools=TOOLS, tool_choice={"type": "any"}, stream=True, **ASK)
    with pytest.raises(anthropic.APIStatusError, match="forbids the script") as caught:
        list(stream)
    assert caught.value.body["error"]["type"] == "overloaded_error"


def test_a_waiting_stream_has_pings(http, monkeypatch, resume):
    monkeypatch.setattr(exchange, "HEARTBEAT_S", 0.01)
    body = ASK | dict(messages=HI, stream=True, ignore_eos=True)
    with http.stream("POST", "/v1/messages", json=body, headers={"x-api-key": "ann"}) as response:
        assert "event: ping" in response.iter_lines()


def test_a_long_wait_has_empty_deltas_that_leave_the_message_as_it_is(client, model, monkeypatch, resume):
    monkeypatch.setattr(exchange, "HEARTBEAT_S", 0.01)
    monkeypatch.setattr(messages, "MAX_PINGING_S", 0)
    script(monkeypatch, model, "<think>\nHm.\n</think>\n\nYes.")
    ask = ASK | dict(messages=HI, thinking={"type": "adaptive"})
    with client.messages.stream(**ask) as stream:
        heartbeat = next(event for event in stream if event.type == "message_delta")
        resume.set()
        streamed = stream.get_final_message()
    whole = client.messages.create(**ask)
    assert heartbeat.delta.stop_reason is None
    assert [block.type for block in streamed.content] == ["thinking", "text"]
    assert streamed.stop_reason == "end_turn"
    assert streamed.usage.output_tokens == whole.usage.output_tokens
