"""A protocol is one module: a made-up one gets its own answers, events, heartbeats and errors from the same server."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from orbitquant.runtime.serve import app, counting, exchange, protocols
from orbitquant.runtime.serve.protocols.interface import AnswerWriter, ApiRequest, Count, End, Endpoint, Output, Waiting
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.bodies.body import Body
from tests.serve.conftest import serving
from tests.serve.test_access import direct

PATH = "/plain"
SETTINGS = dict(seed=1, max_new_tokens=8)


class PlainWriter(AnswerWriter):
    def answer(self, choices, usage):
        return {"said": choices[0].delta.text, "tokens": usage.completion_tokens}

    async def stream(self, events):
        async for event in events:
            if isinstance(event, Waiting):
                yield "ping\n"
            elif isinstance(event, Output | End):
                yield event.delta.text.encode().hex() + "\n"


def read(post):
    body = Body([post.fields["say"]], Settings(**SETTINGS))
    if "count" in post.fields:
        return Count(body, lambda tokens: {"tokens": tokens})
    return ApiRequest(body, stream="live" in post.fields, users=[], writer=PlainWriter())


@pytest.fixture(scope="module")
def http(model):
    endpoints = [Endpoint(PATH, read, lambda error: {"sorry": [error.code, error.field]}, prompt_field="say")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(app, "ENDPOINTS", endpoints)
        patch.setattr(protocols, "ENDPOINTS", endpoints)
        with serving(model, 0) as url, direct(url) as client:
            yield client


def test_it_writes_its_own_answer(http, model):
    assert http.post(PATH, json={"say": "Hi"}).json() == {"said": model.generate("Hi", **SETTINGS).text, "tokens": 8}


def test_it_can_send_heartbeats_while_the_model_is_silent(http, model, resume, monkeypatch):
    monkeypatch.setattr(exchange, "HEARTBEAT_S", 0.01)
    with http.stream("POST", PATH, json={"say": "Hi", "live": True}) as response:
        pieces = []
        pings = 0
        for line in response.iter_lines():
            if line == "ping":
                pings += 1
            else:
                pieces.append(bytes.fromhex(line).decode())
            if pings > len(pieces) + 2:
                resume.set()
    assert "".join(pieces) == model.generate("Hi", **SETTINGS).text


def test_a_burst_of_counts_passes_a_full_queue_and_a_model_that_stands_still(http, resume):
    def count(length):
        return http.post(PATH, json={"say": "a" * length, "count": True}).json()

    with contextlib.ExitStack() as streams, ThreadPoolExecutor(26) as pool:
        for _ in range(8):
            streams.enter_context(http.stream("POST", PATH, json={"say": "Hi", "live": True}))
        assert http.post(PATH, json={"say": "Hi"}).status_code == 429
        lengths = range(100, 2700, 100)
        assert list(pool.map(count, lengths)) == [{"tokens": 1 + length} for length in lengths]


def test_a_count_has_a_limit_past_the_context(http, monkeypatch):
    monkeypatch.setattr(counting, "MAX_COUNTED_PAST_CONTEXT", 44)
    assert http.post(PATH, json={"say": "a" * 299, "count": True}).json() == {"tokens": 300}
    assert http.post(PATH, json={"say": "a" * 300, "count": True}).status_code == 400


def test_every_refusal_on_its_route_has_its_format(http):
    assert http.post(PATH, json={"say": "a" * 300}).json() == {"sorry": ["context_length_exceeded", "say"]}
    assert http.post(PATH, json={"model": "other"}).json() == {"sorry": ["model_not_found", "model"]}
    assert http.post(PATH, headers={"Origin": "http://localhost:1"}).json() == {"sorry": ["origin_not_allowed", None]}
    assert http.get(PATH).json() == {"sorry": [None, None]}
