"""What is said over HTTP, mostly through OpenAI's own client."""

import json

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from orbitquant.runtime.engine.step_queue import StepQueue
from orbitquant.runtime.text.bodies.openai_messages import MAX_MESSAGES, read_messages

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
NAME = "org/tiny"
HI = [{"role": "user", "content": "Hi 歌"}]
ASK = dict(model=NAME, seed=1, max_tokens=24)
SAME = dict(seed=1, max_new_tokens=24)


def test_a_chat_completion(client, model):
    raw = client.chat.completions.with_raw_response.create(messages=HI, **ASK)
    expected = model.generate(HI, **SAME)
    answer = ChatCompletion.model_validate_json(raw.text, strict=True)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (expected.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (expected.prompt_tokens, 24)
    assert answer.usage.total_tokens == expected.prompt_tokens + 24 and answer.model == NAME


def test_a_streamed_chat_completion(client, model):
    options = dict(stream=True, stream_options={"include_usage": True})
    *chunks, last = client.chat.completions.create(messages=HI, **ASK, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == model.generate(HI, **SAME).text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert chunks[0].choices[0].delta.role == "assistant" and {chunk.id for chunk in chunks} == {last.id}
    assert (last.choices, last.usage.completion_tokens) == ([], 24) and len(chunks) > 3


def test_a_stream_is_server_sent_events(http):
    response = http.post(CHAT, json=dict(messages=HI, stream=True, **ASK))
    *events, done, rest = response.text.split("\n\n")
    assert response.headers["content-type"].startswith("text/event-stream") and (done, rest) == ("data: [DONE]", "")
    assert all(ChatCompletionChunk.model_validate_json(e.removeprefix("data: "), strict=True).choices for e in events)


@pytest.mark.parametrize("prompt, same", [("Hi", "Hi"), (["Hi"], "Hi"), ([9, 8], [9, 8]), ([[9, 8]], [9, 8])])
def test_a_completion_streamed_or_not(client, model, prompt, same):
    raw = client.completions.with_raw_response.create(prompt=prompt, **ASK)
    streamed = "".join(chunk.choices[0].text for chunk in client.completions.create(prompt=prompt, stream=True, **ASK))
    assert Completion.model_validate_json(raw.text).choices[0].text == streamed == model.generate(same, **SAME).text


def test_default_lengths_are_openais(client):
    ask = dict(model=NAME, extra_body={"ignore_eos": True})
    assert client.completions.create(prompt="Hi", **ask).usage.completion_tokens == 16
    assert client.chat.completions.create(messages=HI, **ask).usage.total_tokens == 256
    assert client.chat.completions.create(messages=HI, max_completion_tokens=3, **ask).usage.completion_tokens == 3


def test_no_part_of_a_stop_string_is_sent(client, model):
    text = model.generate(HI, **SAME).text
    ask = dict(messages=HI, stop=text[8:11], **ASK)
    choice = client.chat.completions.create(**ask).choices[0]
    chunks = client.chat.completions.create(stream=True, **ask)
    assert (choice.message.content, choice.finish_reason) == (text[:8], "stop")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text[:8]


@pytest.mark.parametrize(
    "fields, settings",
    [
        (sampling := dict(temperature=1.4, top_p=0.8, top_k=9, min_p=0.1, repetition_penalty=1.5), sampling),
        (dict(top_p=0), dict(temperature=0)),
        (dict(top_k=-1, stop=""), dict(top_k=0)),
        (dict(stop=[""]), {}),
        (dict(seed=-2), dict(seed=2**64 - 2)),
        (dict(n=1, presence_penalty=0.0, logprobs=False, tools=[], stop=None, user="me", suffix=None), {}),
    ],
)
def test_settings_reach_the_sampler(http, model, fields, settings):
    answer = http.post(COMPLETIONS, json=dict(prompt="Hi", **ASK) | fields).json()
    assert answer["choices"][0]["text"] == model.generate("Hi", **SAME | settings).text


def test_messages_as_clients_send_them(client, model):
    reply = client.chat.completions.create(messages=HI, **ASK).choices[0].message
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    sent = [{"role": "developer", "content": "Be brief."}, *HI, reply.model_dump(), {"role": "user", "content": parts}]
    turns = [("system", "Be brief."), ("user", HI[0]["content"]), ("assistant", reply.content), ("user", "a\nb")]
    expected = model.generate([{"role": role, "content": content} for role, content in turns], **SAME)
    assert client.chat.completions.create(messages=sent, **ASK).choices[0].message.content == expected.text


def test_names_and_echoed_fields_are_accepted(client, model):
    named = {"role": "user", "content": "Hi", "name": "Ann"}
    reply = {"role": "assistant", "content": "", "reasoning_content": "Hm."}
    echoed = reply | dict(content=None, tool_calls=[], id="1", provider_specific_fields={"refusal": None})
    assert read_messages([named, echoed, *HI]) == [named, reply, *HI]
    answer = client.chat.completions.create(messages=[named, echoed, *HI], **ASK)
    assert answer.choices[0].message.content == model.generate([named, reply, *HI], **SAME).text


def test_an_offer_to_upgrade_to_http2_is_passed_over(http, model, caplog):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAB"}
    answer = http.post(COMPLETIONS, json=dict(prompt="Hi", **ASK), headers=offer).json()
    assert answer["choices"][0]["text"] == model.generate("Hi", **SAME).text and not caplog.records


@pytest.mark.parametrize(
    "path, key, value",
    [
        (COMPLETIONS, "prompt", "a" * 300),
        (COMPLETIONS, "prompt", "a" * 300_000),
        (COMPLETIONS, "prompt", [1000] * 262_144),
        (CHAT, "messages", HI * MAX_MESSAGES),
    ],
    ids=["text", "long text", "ids", "messages"],
)
def test_a_prompt_beyond_the_context_has_openais_code(http, path, key, value):
    error = http.post(path, json={key: value}).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", key)


def test_models(client):
    assert [card.id for card in client.models.list()] == [NAME] == [client.models.retrieve(NAME).id]
    with pytest.raises(openai.NotFoundError, match=NAME) as caught:
        client.chat.completions.create(model="another", messages=HI)
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize(
    "key, value",
    [
        ("n", 129),
        ("top_logprobs", 2),
        ("echo", True),
        ("logprobs", 0),
        ("frequency_penalty", 2.5),
        ("logit_bias", {"5": 101}),
        ("tools", [{"type": "function", "function": {"name": "f f"}}]),
        ("tool_choice", "required"),
        ("response_format", {"type": "json_schema"}),
        ("reasoning_effort", "some"),
        ("prompt", "Hi"),
        ("temperature", -1),
        ("temperature", "0.5"),
        ("top_k", 1.5),
        ("seed", 2**64),
        ("seed", True),
        ("max_tokens", 0),
        ("stop", 5),
        ("stop", {"a": 1}),
        ("stream", "false"),
        ("stream_options", True),
        ("ignore_eos", "no"),
        ("messages", []),
        ("messages", "Hi"),
        ("messages", [{"role": "user"}]),
        ("messages", [{"role": "function", "content": "4"}]),
        ("messages", [{"role": "user", "content": "Hi", "name": 5}]),
        ("messages", [{"role": "user", "content": "Hi", "images": ["AAAA"]}]),
        ("messages", HI * (MAX_MESSAGES + 1)),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
    ],
)
def test_what_is_not_supported_or_not_valid_gets_a_400_that_names_it(client, key, value):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(messages=HI, **ASK, extra_body={key: value})
    assert (caught.value.param, caught.value.type) == (key, "invalid_request_error")


@pytest.mark.parametrize(
    "body, cause",
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "Hi"', "not valid JSON"),
        (b"[]", "JSON object"),
        (b"{}", "prompt must be"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (rb'{"prompt": "\ud800"}', "UTF-8"),
        (rb'{"prompt": "Hi", "suffix": "\ud800"}', "not supported"),
        (b'{"prompt": "Hi", "temperature": NaN}', "temperature"),
        (b'{"prompt": ["a", 2]}', "prompt must be"),
        (b'{"prompt": [99999]}', "token ids run"),
        (b'{"prompt": []}', "empty"),
        (b'{"prompt": "%s"}' % (b"a" * 300), "max_length"),
        (b'{"prompt": "Hi", "seed": "%s"}' % (b"a" * 9999), "whole number"),
        (b'{"prompt": "Hi", "metadata": %s}' % (b"[" * 40 + b"]" * 40), "32 levels"),
        (b'{"prompt": "Hi", "metadata": %s}' % (b"12" * 201), "400 digits"),
        (b"[" * 90_000, "not valid JSON"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_malformed_body_gets_one_short_line(http, body, cause):
    response = http.post(COMPLETIONS, content=body)
    message = response.json()["error"]["message"]
    assert response.status_code == 400 and cause in message and "\n" not in message and len(message) < 700


def test_a_body_saved_on_windows_reads_the_same(http, model):
    body = json.dumps(dict(prompt="Hi", **ASK), indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert http.post(COMPLETIONS, content=body).json()["choices"][0]["text"] == model.generate("Hi", **SAME).text


@pytest.mark.parametrize("path, status", [("/v1/images", 404), (CHAT, 405)])
def test_a_wrong_route_gets_openais_error_too(http, path, status):
    response = http.get(path)
    assert response.status_code == status and set(response.json()["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("stream", [False, True])
def test_usage_counts_the_cached_tokens(client, stream):
    def usage():
        streaming = dict(stream=True, stream_options={"include_usage": True}) if stream else {}
        reply = client.chat.completions.create(
            messages=[{"role": "user", "content": f"{stream} " * 9}], **ASK, **streaming
        )
        return ([*reply][-1] if stream else reply).usage

    first = usage()
    second = usage()
    assert first.prompt_tokens_details.cached_tokens < 20
    assert second.prompt_tokens_details.cached_tokens == second.prompt_tokens - 1


def test_a_failure_of_the_model_is_an_error_and_never_a_short_answer(client, monkeypatch):
    advance = StepQueue.advance

    def fail_unless_tiny(steps, generations):
        return 1 / 0 if any(each.request.max_tokens == 24 for each in generations) else advance(steps, generations)

    with monkeypatch.context() as patch:
        patch.setattr(StepQueue, "advance", fail_unless_tiny)
        with pytest.raises(openai.InternalServerError, match="division"):
            client.chat.completions.create(messages=HI, **ASK)
        with pytest.raises(openai.APIError, match="division"):
            list(client.chat.completions.create(messages=HI, stream=True, **ASK))
    assert client.chat.completions.create(messages=HI, **ASK).usage.completion_tokens == 24
