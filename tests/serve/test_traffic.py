"""Many clients, and clients that send too much or leave."""

import contextlib
import gc
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import openai
import pytest

from orbitquant.runtime.engine import group
from orbitquant.runtime.serve import delivery, exchange, intake
from orbitquant.runtime.serve.model_thread import ModelThread
from orbitquant.runtime.serve.protocols.openai_format import ChoicesWriter
from orbitquant.runtime.text.bodies import fields
from orbitquant.runtime.text.bodies.fields import MAX_NON_NUMBERS, MAX_REQUEST_BYTES, MAX_VALUES
from orbitquant.runtime.text.replies.reply import Reply
from orbitquant.runtime.text.replies.reply_text import ReplyText
from tests.serve.conftest import MAX_QUEUE, serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

PATH = "/v1/completions"
LONG = dict(prompt="Hi", max_tokens=200, ignore_eos=True)


def load(http):
    health = http.get("/health").json()
    return health["running"], health["waiting"]


@contextlib.contextmanager
def sent(url, request, *, withheld=0):
    """A connection that has sent a request, but for its last bytes, and is dropped after the block."""
    body = json.dumps(request).encode()
    address = urlsplit(url)
    head = f"POST {PATH} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        connection.sendall(head.encode() + body[: len(body) - withheld])
        yield connection


def test_a_seeded_request_reads_the_same_alone_and_among_seven_others(client, http, resume):
    def ask(seed):
        keys = dict(prompt="Hi" * seed, seed=seed, temperature=seed / 4, max_tokens=20 + seed)
        return client.completions.create(model="org/tiny", **keys, extra_body={"ignore_eos": True}).choices[0].text

    with ThreadPoolExecutor(8) as pool:
        together = pool.map(ask, range(1, 9))
        wait_until(lambda: load(http) == (8, 0))
        resume.set()
    assert list(together) == [ask(seed) for seed in range(1, 9)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_server_says_429_and_those_who_leave_make_room(client, http, url, resume, stream):
    with contextlib.ExitStack() as connections:
        for _ in range(8 + MAX_QUEUE):
            connections.enter_context(sent(url, LONG | dict(stream=stream)))
        wait_until(lambda: load(http) == (8, MAX_QUEUE))
        with pytest.raises(openai.RateLimitError, match="--max-queue") as caught:
            client.completions.create(model="org/tiny", prompt="Hi")
        assert caught.value.response.headers["retry-after"] == "1"
    wait_until(lambda: load(http) == (0, 0))
    assert client.completions.create(model="org/tiny", prompt="Hi", max_tokens=1).usage.prompt_tokens == 3


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_limit(http, chunked):
    def status(size):
        body = b'{"prompt": "Hi"}'.ljust(size)
        return http.post(PATH, content=iter([body]) if chunked else body).status_code

    assert (status(MAX_REQUEST_BYTES), status(MAX_REQUEST_BYTES + 1)) == (200, 413)


@pytest.mark.parametrize(
    "item, count",
    [(b"[]", 1_300_000), (b"{}", MAX_NON_NUMBERS), (rb'"\\"', MAX_NON_NUMBERS), (b'""', 1_300_000), (b"1", MAX_VALUES)],
)
def test_a_body_of_too_many_values_is_refused_unparsed(http, monkeypatch, item, count):
    monkeypatch.delattr(fields, "parse_json_object")
    response = http.post(PATH, content=b'{"prompt": "Hi", "metadata": [%s]}' % b",".join([item] * count))
    assert response.status_code == 400 and "Send fewer" in response.json()["error"]["message"]


def test_punctuation_within_a_string_is_not_counted(http):
    assert http.post(PATH, json=dict(prompt="Hi", metadata={"log": '\\"[{,' * MAX_VALUES})).status_code == 200


def test_a_large_body_holds_up_no_small_one(http, model, monkeypatch):
    entered = threading.Event()
    released = threading.Event()
    check = model.prompter.check_without_decoding

    def slow_if_long(prompt, *rest):
        if len(prompt) > 2:
            entered.set()
            released.wait(120)
        return check(prompt, *rest)

    monkeypatch.setattr(model.prompter, "check_without_decoding", slow_if_long)
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(http.post, PATH, json=dict(prompt="a" * 100_000))
        assert entered.wait(60) and http.post(PATH, json=dict(prompt="Hi")).status_code == 200
        released.set()
    assert large.result().status_code == 400


def test_the_bodies_that_are_being_read_have_a_limit_together(http, url, monkeypatch):
    monkeypatch.setattr(intake, "MAX_READING_BYTES", 150_000)
    large = dict(prompt="Hi", max_tokens=1, metadata={"log": "a" * 100_000})
    with sent(url, large, withheld=1):
        wait_until(lambda: load(http) == (0, 1))
        wait_until(lambda: http.post(PATH, json=large).status_code == 429)
        assert http.post(PATH, json=dict(prompt="Hi", max_tokens=1)).status_code == 200
    wait_until(lambda: load(http) == (0, 0))
    assert http.post(PATH, json=large).status_code == 200


def test_the_requests_that_are_being_read_have_a_limit(http, url, monkeypatch):
    monkeypatch.setattr(intake, "MAX_READING_BEYOND_QUEUE", 1 - 8 - MAX_QUEUE)
    with sent(url, LONG, withheld=1):
        wait_until(lambda: load(http) == (0, 1))
        assert http.post(PATH, json=LONG).status_code == 429
    wait_until(lambda: load(http) == (0, 0))


def test_a_body_that_never_ends_does_not_keep_its_place(http, url, monkeypatch):
    monkeypatch.setattr(intake, "BODY_TIMEOUT_S", 0.05)
    with sent(url, LONG, withheld=1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")
        assert load(http) == (0, 0)


def test_one_token_overtakes_64_choices(http, url, resume):
    with sent(url, LONG | dict(n=64)):
        wait_until(lambda: load(http) == (8, 56))
        assert http.post(PATH, json=dict(prompt="Ho", max_tokens=1)).status_code == 200
    wait_until(lambda: load(http) == (0, 0))


@pytest.fixture
def long_chunks(monkeypatch):
    """Makes a few chunks of a stream fill a socket's buffers, and a few more pause its request."""
    chunk = ChoicesWriter.chunk
    monkeypatch.setattr(ChoicesWriter, "chunk", lambda *given: chunk(*given) | {"padding": " " * 30_000})
    monkeypatch.setattr(group, "MAX_UNREAD_EVENTS", 5)


@pytest.mark.parametrize("returns", [True, False])
def test_a_stream_pauses_until_its_client_reads_or_leaves(http, model, long_chunks, returns):
    ask = LONG | dict(seed=1, logprobs=2, max_tokens=50)
    with http.stream("POST", PATH, json=ask | dict(stream=True)) as stream:
        [generation] = wait_until(lambda: [each for each in model.scheduler.running if each.waits_for_reader])
        whole = http.post(PATH, json=ask).json()["choices"][0]
        assert len(generation.tokens) < 50
        if returns:
            chunks = [json.loads(line.removeprefix("data: ")) for line in stream.iter_lines() if "{" in line]
            assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole["text"]
    wait_until(lambda: generation.ended)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_never_reads_is_dropped(http, url, model, long_chunks, monkeypatch, caplog, stream):
    monkeypatch.setattr(ChoicesWriter, "answer", lambda *_: {"padding": " " * 20_000_000})
    monkeypatch.setattr(delivery, "READ_TIMEOUT_S", 0.05)
    with sent(url, LONG | dict(stream=stream, logprobs=2)):
        wait_until(lambda: "has not read its answer" in caplog.text)
        wait_until(lambda: load(http) == (0, 0) and not model.scheduler.busy)


def test_an_answer_that_is_held_whole_has_a_limit_of_log_probabilities(http, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_HELD_LOGPROBS", 30)
    ask = LONG | dict(logprobs=2, max_tokens=11)
    assert http.post(PATH, json=ask | dict(max_tokens=10)).status_code == 200
    assert http.post(PATH, json=ask | dict(stream=True)).text.endswith("[DONE]\n\n")
    for too_many in (ask, ask | dict(prompt="a" * 11, echo=True, max_tokens=0)):
        response = http.post(PATH, json=too_many)
        assert response.status_code == 400 and "more than 30 log-probabilities" in response.text


@pytest.mark.parametrize("method", ["push", "finish"])
def test_a_reply_that_cannot_be_parsed_gets_its_cause_and_puts_the_model_in_no_doubt(http, monkeypatch, method):
    doubts = []
    monkeypatch.setattr(ModelThread, "check_model", doubts.append)
    monkeypatch.setattr(ReplyText, method, lambda *_, **__: 1 / 0)
    response = http.post(PATH, json=LONG | dict(max_tokens=3))
    assert response.status_code == 500 and "division by zero" in response.text and not doubts


def test_500_mixed_requests_leave_nothing_behind(model, caplog):
    """benchmarks/serving.py sends such a mix to a real model, and measures the memory."""
    expected = model.generate("Hi", seed=1, max_new_tokens=12).text

    def visit(number):
        ask = dict(prompt="Hi", seed=1, max_tokens=12)
        match number % 5:
            case 0:
                assert http.post(PATH, json=ask).json()["choices"][0]["text"] == expected
            case 1:
                assert http.post(PATH, json=ask | dict(stream=True)).text.endswith("[DONE]\n\n")
            case 2:
                assert http.post(PATH, content=json.dumps(ask)[: number % 40]).status_code == 400
            case 3:
                with sent(url, LONG | dict(stream=True)) as connection:
                    connection.recv(1)
            case 4:
                with sent(url, LONG, withheld=number % 2):
                    pass

    def live_replies():
        gc.collect()
        return sum(type(thing) is Reply for thing in gc.get_objects())

    before = live_replies()
    with serving(model, 500) as url, httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(visit, range(500)))
        visit(0)
        wait_until(lambda: load(http) == (0, 0))
        assert live_replies() <= before + 1  # The scheduler's thread still names the last.
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
