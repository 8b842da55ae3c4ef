"""What it takes to run a server: tokenizing, metrics and the log."""

import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from orbitquant.runtime.serve import request_log
from orbitquant.runtime.serve.protocols.tokenize import MAX_TOKENS_PAST_CONTEXT
from orbitquant.runtime.serve.request_log import RequestLog
from orbitquant.runtime.support.options import Settings
from tests.serve.conftest import serving, wait_until
from tests.serve.test_access import direct
from tests.serve.test_protocol import CHAT, COMPLETIONS, HI
from tests.serve.test_traffic import LONG, sent

HUGE = "word " * 200_000


def test_tokenize_gives_the_prompts_ids_even_past_the_context(http, model):
    for key, prompt in (("prompt", "Hi" * 200), ("messages", HI)):
        ids = model.tokenize(prompt)
        assert http.post("/tokenize", json={key: prompt}).json() == dict(count=len(ids), max_model_len=256, tokens=ids)
    bare = http.post("/tokenize", json=dict(prompt="Hi", add_special_tokens=False)).json()
    assert bare["tokens"] == model.tokenize("Hi")[1:]
    assert http.post("/tokenize", json=dict(prompt=[1])).json()["error"]["param"] == "prompt"


@pytest.mark.parametrize(
    "fields",
    [
        dict(prompt=HUGE),
        dict(prompt=HUGE, add_special_tokens=False),
        dict(messages=[{"role": "user", "content": HUGE}]),
    ],
    ids=["text", "bare text", "messages"],
)
def test_tokenize_refuses_a_huge_text_after_reading_a_small_part(http, model, monkeypatch, fields):
    inner = type(model.prompter.tokenizer.inner)
    tokenize = inner.__call__
    lengths = []

    def measured(self, text, **keywords):
        lengths.append(len(text))
        return tokenize(self, text, **keywords)

    monkeypatch.setattr(inner, "__call__", measured)
    error = http.post("/tokenize", json=fields).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "Send it in pieces" in error["message"]
    assert 0 < sum(lengths) < 2 * MAX_TOKENS_PAST_CONTEXT


def test_tokenize_refuses_megabytes_by_their_size_alone(http):
    error = http.post("/tokenize", json={"prompt": " " * 3_900_000}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "bytes" in error["message"]


def test_metrics_and_the_log_count_requests_and_hold_no_text(model):
    lines = []
    with serving(model, 0, log=RequestLog(lines.append)) as url, direct(url) as http:
        usage = http.post(COMPLETIONS, json=dict(prompt="secret", n=2, seed=1)).json()["usage"]
        http.post(CHAT, json={"secret": 1})
        http.get("/api/tags%0A?secret")
        with sent(url, LONG, withheld=1):
            pass
        wait_until(lambda: len(lines) == 4)
        page = http.get("/metrics").text
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    values = {(sample.name.removeprefix("orbitquant_"), *sample.labels.values()): sample.value for sample in samples}
    expected = [(COMPLETIONS, "200"), (CHAT, "400"), ("other", "404"), (COMPLETIONS, "499")]
    assert [line.split()[3] for line in lines] == [status for _, status in expected]
    assert [line.split()[2] for line in lines] == [COMPLETIONS, CHAT, "/api/tags%0A", COMPLETIONS]
    assert [values["requests_total", *labels] for labels in expected] == [1] * 4
    assert values["completion_tokens_total",] == usage["completion_tokens"] and values["prompt_tokens_total",] == 7
    assert values["time_to_first_token_seconds_count",] == 1 and values["requests_running",] == 0
    assert "secret" not in page + "".join(lines)


def test_the_log_gives_a_refusals_reason_without_the_text_that_the_client_is_shown(model):
    text = 'secret\'s "secret" must be ' * 40
    reasons = {
        "field=temperature reason: ": dict(messages=HI, temperature=text),
        "role": dict(messages=[{"role": text, "content": text}]),
        "cannot be enforced": dict(messages=HI, regex="(secret"),
        "code=context_length_exceeded field=messages": dict(messages=[{"role": "user", "content": text}]),
    }
    lines = []
    with serving(model, 0, log=RequestLog(lines.append)) as url, direct(url) as http:
        answers = [http.post(CHAT, json=body) for body in reasons.values()]
    assert [answer.status_code for answer in answers] == [400] * len(reasons)
    assert "secret" in answers[0].text
    for reason, line in zip(reasons, lines, strict=True):
        assert reason in line
        assert "secret" not in line
    assert "it must be a number" in lines[0]


def test_sampling_flags_are_defaults_that_a_body_overrides(model):
    def ask(path=COMPLETIONS, **fields):
        answer = http.post(path, json=fields).json()
        return answer["choices"][0].get("text"), answer["usage"]["completion_tokens"]

    defaults = Settings(seed=1, max_new_tokens=20, regex="[a-f]{30}", think=True)
    with serving(model, 0, defaults=defaults) as url, direct(url) as http:
        assert ask(prompt="Hi") == (model.generate("Hi", seed=1, max_new_tokens=20, regex="[a-f]{30}").text, 20)
        own = dict(seed=2, grammar="start: /[0-9]{30}/")
        assert ask(prompt="Hi", max_tokens=5, **own) == (model.generate("Hi", max_new_tokens=5, **own).text, 5)
        assert ask(CHAT, messages=HI) == (None, 20)  # This model cannot think.


def test_a_log_that_nobody_reads_stops_no_request(model, monkeypatch):
    monkeypatch.setattr(request_log, "_MAX_UNWRITTEN_LINES", 1)
    with serving(model, 0, log=RequestLog(lambda _: threading.Event().wait())) as url, direct(url) as http:
        assert [http.get("/v1/models").status_code for _ in range(5)] == [200] * 5
