"""Fields beyond ours: an unknown one is ignored, another name for ours is obeyed, and a feature we lack is refused."""

import json

import pytest

from orbitquant.runtime.serve.request_log import RequestLog
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.bodies.fields import MAX_IGNORED_FIELDS, FieldError, IgnoredFields
from orbitquant.runtime.text.bodies.openai_body import read_chat_body
from tests.serve.conftest import serving
from tests.serve.test_access import direct
from tests.serve.test_protocol import ASK, CHAT, COMPLETIONS, HI, SAME

SCHEMA = {"type": "integer"}


def read(**fields):
    return read_chat_body({"messages": HI} | fields, Settings(max_new_tokens=7), IgnoredFields())


def with_schema(**keys):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA, **keys}}


@pytest.mark.parametrize(
    "fields",
    [
        dict(reasoning_effort="high"),
        dict(think=True),
        dict(verbosity="low", prediction={"type": "content", "content": "a"}, cache_prompt=True, keep_alive="5m"),
        dict(stream_options={"continuous_usage_stats": True}, options={"num_ctx": 4096}),
        dict(mirostat=0, mirostat_tau=5, typical_p=1.0, grammar="", min_tokens=0, bad_words=[], repeat_last_n=64),
        dict(add_special_tokens=False, echo=False, best_of=1),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_hint_changes_nothing(http, model, fields):
    answer = http.post(CHAT, json=dict(messages=HI, **ASK, **fields)).json()
    assert answer["choices"][0]["message"]["content"] == model.generate(HI, **SAME).text


@pytest.mark.parametrize(
    "theirs, ours",
    [
        (dict(repeat_penalty=1.3), dict(repetition_penalty=1.3)),
        (dict(n_predict=5), dict(max_tokens=5)),
        (dict(n_predict=-1, max_tokens=5), dict(max_tokens=5)),
        (dict(options={"num_predict": 5, "top_k": 2}), dict(max_tokens=5, top_k=2)),
        (dict(guided_json=SCHEMA), dict(json_schema=SCHEMA)),
        (dict(structured_outputs={"regex": "a", "novelty": 1}), dict(regex="a")),
        (dict(format="json"), dict(response_format={"type": "json_object"})),
        (dict(format=SCHEMA), dict(response_format=with_schema())),
        (dict(think=False), dict(reasoning_effort="none")),
        (dict(reasoning={"effort": "low"}), dict(reasoning_effort="low")),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_another_name_means_the_same(theirs, ours):
    assert read(**theirs) == read(**ours) != read()


def test_a_limit_of_minus_one_is_none(http):
    answer = http.post(COMPLETIONS, json=dict(prompt="Hi", max_tokens=-1, ignore_eos=True)).json()
    assert answer["usage"]["total_tokens"] == 256


@pytest.mark.parametrize(
    "fields",
    [
        dict(best_of=2),
        dict(modalities=["text", "audio"]),
        dict(functions=[{"name": "f"}]),
        dict(min_tokens=5),
        dict(stop_token_ids=[5]),
        dict(add_special_tokens=True),
        dict(structured_outputs={"choice": ["a"]}),
        dict(mirostat=2),
        dict(repeat_last_n=64, repeat_penalty=1.1),
        dict(repeat_penalty=1.1, repetition_penalty=1.2),
        dict(format="yaml"),
        dict(system="Be brief."),
        dict(previous_response_id="resp_1"),
        dict(thread={"type": "continue"}),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_would_change_the_answer_and_cannot_be_honoured_is_refused(fields):
    with pytest.raises(FieldError) as caught:
        read(**fields)
    assert caught.value.field == next(iter(fields))


@pytest.mark.parametrize("keys, is_strict", [({}, False), ({"strict": False}, False), ({"strict": True}, True)])
def test_a_response_format_is_strict_only_if_it_says_so(keys, is_strict):
    assert read(response_format=with_schema(**keys)).settings.strict_schema is is_strict


@pytest.mark.parametrize(
    "sent, read_as",
    [
        (dict(content=[{"type": "refusal", "refusal": "No."}]), dict(content="No.")),
        (dict(content="4", thinking="Hm."), dict(content="4", reasoning_content="Hm.")),
        (
            dict(content=[{"type": "thinking", "thinking": "Hm.", "signature": ""}, {"type": "text", "text": "4"}]),
            dict(content="4", reasoning_content="Hm."),
        ),
        (
            dict(content=[{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]),
            dict(content="", reasoning_content="Hm."),
        ),
        (dict(content=[{"type": "redacted_thinking", "data": "AA"}, {"type": "text", "text": "4"}]), dict(content="4")),
    ],
)
def test_an_assistants_refusal_and_thinking_are_read(sent, read_as):
    assert read(messages=[{"role": "assistant", **sent}]).prompts == [[{"role": "assistant", **read_as}]]


def test_an_unknown_key_of_a_tool_stays_out_of_the_prompt():
    sent = {"type": "function", "function": {"name": "f", "novelty": 1}, "cache_control": {"type": "ephemeral"}}
    assert read(tools=[sent]).settings.tools == [{"type": "function", "function": {"name": "f"}}]


def test_unknown_fields_are_named_once_in_a_log_that_they_cannot_flood_or_forge(model):
    body = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi", "a": "secret"}], "b": "secret"}],
        "stream_options": {"c": "secret"},
        "response_format": {"type": "text", "d": "secret"},
        "e\n\x1b\ud800": "secret",
        "max_tokens": 1,
    }
    flood = {"prompt": "Hi"} | {f"{number}{'x' * 500}": 1 for number in range(2 * MAX_IGNORED_FIELDS)}
    lines = []
    with serving(model, 0, log=RequestLog(lines.append)) as url, direct(url) as http:
        for path, fields in ((CHAT, body), (CHAT, body), ("/tokenize", flood)):
            assert http.post(path, content=json.dumps(fields)).status_code == 200

    warnings = [line for line in lines if line.startswith("warning: ")]
    expected = {"messages[].content[].a", "messages[].b", "stream_options.c", "response_format.d", r"e\n\x1b\ud800"}
    assert {line.split("'")[1] for line in warnings[:5]} == expected
    assert len(set(warnings)) == len(warnings) == MAX_IGNORED_FIELDS
    assert all(line.isprintable() and len(line) < 200 and "secret" not in line for line in lines)
