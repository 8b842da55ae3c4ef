"""Several models in one server: their names, their loading and unloading, and their failures."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import anthropic
import pytest
import torch

from orbitquant.errors import InputError
from orbitquant.formats.tensor_files import mapped_weight_bytes
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.engine import budget
from orbitquant.runtime.engine.scheduler import Scheduler
from orbitquant.runtime.serve import exchange
from orbitquant.runtime.serve.catalog import Catalog, Listing, open_catalog
from orbitquant.runtime.serve.model_thread import ModelThread
from orbitquant.runtime.serve.pool import ModelPool
from orbitquant.runtime.serve.request_log import RequestLog
from orbitquant.runtime.serve.served_model import MemoryNeed, ServedModel
from orbitquant.runtime.support.options import LoadOptions
from tests.embed.embedders import MAX_LENGTH, encoder
from tests.serve.conftest import borrowed, client_of, serving, wait_until
from tests.serve.test_access import direct
from tests.serve.test_traffic import LONG, PATH, load, sent

OPTIONS = LoadOptions(calibration="none", device="cpu", threads=1, max_length=256)


class Shelf:
    """A server with the models a, b and c, of which only so many fit in memory. All are one loaded model in truth."""

    def __init__(self, model, room):
        self.model = model
        self.room = room
        self.loaded = []
        self.loads = []
        self.before_load = lambda name: None
        self.catalog = Catalog([Listing([name], self._served(name)) for name in "abc"])

    def _served(self, name):
        shelf = self

        class Need(MemoryNeed):
            def fits(self, length):
                return len(shelf.loaded) < shelf.room

        class Served(ServedModel):
            def unload(self, model):
                shelf.loaded.remove(name)

            def release_memory(self):
                pass

        def load_model():
            self.before_load(name)
            self.loads.append(name)
            self.loaded.append(name)
            return self.model

        return Served(name, self.model.max_length, self.model.prompter, Need(torch.device("cpu")), load_model)

    def ask(self, name, **fields):
        return self.http.post(PATH, json=dict(model=name, prompt="Hi", max_tokens=1) | fields)


@pytest.fixture
def shelf(model):
    with contextlib.ExitStack() as stack:

        def start(room=3, max_queue=2, **pool_options):
            shelf = Shelf(model, room)
            shelf.pool = ModelPool(shelf.catalog.models, **pool_options)
            shelf.url = stack.enter_context(serving(shelf.catalog, max_queue, pool=shelf.pool))
            shelf.http = stack.enter_context(direct(shelf.url))
            return shelf

        yield start
    model.scheduler.rows = MAX_DECODE_ROWS


def test_models_load_when_asked_for_and_the_least_recently_used_makes_room(shelf):
    server = shelf(room=2)
    assert server.http.post("/tokenize", json=dict(model="b", prompt="Hi")).json()["count"] == 3
    assert server.ask("b", prompt="a" * 300, stream=True).status_code == 400
    assert server.loads == []
    assert [server.ask(name).json()["model"] for name in "abac"] == list("abac")
    assert server.loads == ["a", "b", "c"]
    assert server.loaded == ["a", "c"]


def test_idle_models_make_room_for_a_request_to_a_loaded_one(shelf, monkeypatch):
    server = shelf()
    for name in "abc":
        server.ask(name)
    monkeypatch.setattr(ModelThread, "has_room_for", lambda _, length: length < 100 or len(server.loaded) < 3)
    server.ask("a")
    assert server.loaded == ["a", "b", "c"]
    assert server.ask("a", prompt="a" * 100).status_code == 200
    assert server.loaded == ["a", "c"]


def test_a_busy_model_stays_and_takes_no_more_requests_until_it_has_made_room(shelf, resume):
    server = shelf(room=1, idle_unload_s=0)
    with ThreadPoolExecutor(2) as clients, sent(server.url, LONG | dict(model="a")):
        wait_until(lambda: load(server.http) == (1, 0))
        other = clients.submit(server.ask, "b")
        wait_until(lambda: server.pool._draining)
        later = clients.submit(server.ask, "a")
        wait_until(lambda: load(server.http) == (1, 2))
        assert server.loaded == ["a"]
        resume.set()
        assert other.result().status_code == later.result().status_code == 200
    assert server.loads == ["a", "b", "a"]
    wait_until(lambda: not server.loaded)


def test_a_load_that_nobody_waits_for_any_more_is_given_up(shelf, resume):
    server = shelf(room=1)
    with sent(server.url, LONG | dict(model="a")):
        wait_until(lambda: load(server.http) == (1, 0))
        with sent(server.url, LONG | dict(model="b")):
            wait_until(lambda: server.pool._draining)
        wait_until(lambda: load(server.http) == (1, 0))
        assert server.ask("a").status_code == 200
    assert server.loads == ["a"]


@pytest.mark.parametrize("idle_unload_s", [None, 0])
def test_clients_that_come_and_leave_never_overfill_the_memory_or_keep_a_model(shelf, idle_unload_s):
    server = shelf(room=2, max_queue=60, idle_unload_s=idle_unload_s)
    loaded_counts = []
    server.before_load = lambda _: loaded_counts.append(len(server.loaded))

    def visit(number):
        name = "abc"[number % 3]
        if number % 2:
            assert server.ask(name).json()["model"] == name
            return
        with sent(server.url, LONG | dict(model=name)):
            pass

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(visit, range(60)))
    wait_until(lambda: load(server.http) == (0, 0))
    wait_until(lambda: not any(residence.leases for residence in server.pool._residences.values()))
    assert max(loaded_counts) < server.room


def test_a_slow_load_sends_heartbeats_and_holds_up_no_other_model(shelf, monkeypatch):
    monkeypatch.setattr(exchange, "HEARTBEAT_S", 0.01)
    server = shelf(max_queue=0, rows=1)
    server.ask("a")
    may_load = threading.Event()
    server.before_load = lambda _: may_load.wait(60)
    with server.http.stream("POST", PATH, json=dict(model="b", prompt="Hi", stream=True)) as stream:
        lines = filter(None, stream.iter_lines())
        assert [next(lines)[0] for _ in range(3)] == [":"] * 3
        assert server.ask("b").status_code == 429
        assert server.ask("a").status_code == 200
        may_load.set()
        assert list(lines)[-1] == "data: [DONE]"


def test_a_model_that_fails_to_load_tells_its_own_requests_and_is_tried_again(shelf):
    def fail(name):
        if name == "b":
            raise InputError("the disk is full.")

    server = shelf()
    server.before_load = fail
    refused = server.ask("b", stream=True)
    assert refused.status_code == 500
    assert refused.json()["error"]["message"] == "the model 'b' cannot be loaded: the disk is full."
    assert server.ask("a").status_code == server.http.get("/health").status_code == 200
    server.before_load = lambda _: None
    assert server.ask("b").status_code == 200


def test_a_load_that_runs_out_of_memory_is_repeated_without_the_idle_models(shelf):
    def fail_beside_another(_):
        if server.loaded:
            raise torch.OutOfMemoryError

    server = shelf()
    server.before_load = fail_beside_another
    assert server.ask("a").status_code == server.ask("b").status_code == 200
    assert server.loaded == ["b"]


def test_a_model_that_fails_later_is_loaded_anew_and_the_others_stay(shelf, monkeypatch):
    server = shelf()
    server.ask("a")
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "submit", lambda *_: None)
        patch.setattr(Scheduler, "run_until", lambda *_: threading.current_thread() in earlier_threads or 1 / 0)
        earlier_threads = threading.enumerate()
        error = server.ask("b").json()["error"]
    assert error["code"] == "model_failed"
    assert "division by zero" in error["message"]
    assert server.ask("a").status_code == server.ask("b").status_code == 200
    assert server.loads == ["a", "b", "b"]


def test_a_lone_model_loads_unasked_and_its_failure_ends_the_server(model):
    def fail():
        raise InputError("the disk is full.")

    catalog = Catalog([Listing(["a"], replace(borrowed(model, "a").model, load=fail))])
    pool = ModelPool(catalog.models)
    with serving(catalog, 0, pool=pool):
        assert wait_until(lambda: pool.failure) == "the model 'a' cannot be loaded: the disk is full."


def test_a_budget_lets_a_busy_model_use_the_memory_that_another_has_given_up(tiny, monkeypatch):
    options = replace(OPTIONS, max_length=4096)
    folder = tiny(tokenizer=True, max_position_embeddings=4096)
    [served] = open_catalog({str(folder): ["long"]}, options).models
    with served.load() as model:
        own_budget = model.scheduler.decoder.cache.budget
        monkeypatch.setattr(budget, "free_bytes", lambda _: 0)
        assert not own_budget.has_room_for(2000)
        with contextlib.closing(model.stream("Hi", ignore_eos=True, max_new_tokens=500)) as stream:
            next(stream)
            monkeypatch.undo()
            assert own_budget.has_room_for(2000)
            with pytest.raises(InputError, match="memory"):
                model.generate("a" * 2000, max_new_tokens=1)
            own_budget.has_gained_memory = True
            assert model.generate("a" * 2000, max_new_tokens=1).prompt_tokens == 2001


def test_a_text_model_an_embedder_and_a_damaged_one_from_their_files(tiny, hub, tmp_path):
    damaged = shutil.copytree(tiny(tokenizer=True), tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"half")
    hub.publish("org/chat", tiny(tokenizer=True))
    hub.publish("org/other", tiny(tokenizer=True))
    names = {"org/chat": ["chat", "org/chat"], str(encoder(tmp_path / "bert")): ["bert"], str(damaged): ["damaged"]}
    catalog = open_catalog(names, OPTIONS)
    hub.asked.clear()
    lines = []
    log = RequestLog(lines.append)
    pool = ModelPool(catalog.models, idle_unload_s=0, log=log)
    mapped_before = mapped_weight_bytes()

    with serving(catalog, 0, pool=pool, log=log) as url, direct(url) as http, client_of(url) as client:
        lengths = {"chat": 256, "bert": MAX_LENGTH, "damaged": None}
        assert {card.id: card.max_model_len for card in client.models.list()} == lengths
        no_proxy = anthropic.DefaultHttpxClient(trust_env=False)
        with anthropic.Anthropic(base_url=url, api_key="unused", http_client=no_proxy) as claude:
            assert {card.id: card.max_input_tokens for card in claude.models.list()} == lengths
            assert claude.models.retrieve("org/chat").max_input_tokens == 256

        ask = dict(prompt="Hi", seed=1)
        first = http.post(PATH, json=ask | dict(model="chat")).json()
        wait_until(lambda: "Unloaded chat after 0 s without a request" in lines)
        assert mapped_weight_bytes() <= mapped_before
        again = http.post(PATH, json=ask | dict(model="org/chat")).json()
        assert again["choices"] == first["choices"]
        assert again["model"] == "org/chat"

        embedded = client.embeddings.create(model="bert", input=["Hi"] * 129 + ["Ho"], dimensions=8)
        assert [len(each.embedding) for each in embedded.data] == [8] * 130
        assert embedded.data[0].embedding == pytest.approx(embedded.data[128].embedding, abs=1e-4)
        assert embedded.data[0].embedding != pytest.approx(embedded.data[129].embedding, abs=1e-4)
        assert embedded.usage.prompt_tokens == 4 * 130

        refusals = [
            (PATH, dict(model="org/other"), 404, "Ask for 'chat' or 'bert' or 'damaged'"),
            (PATH, dict(model="damaged"), 500, "is damaged"),
            (PATH, dict(model="bert"), 400, "Ask for 'chat'"),
            ("/v1/embeddings", dict(model="chat", input="Hi"), 400, "Ask for 'bert'"),
            ("/v1/embeddings", dict(model="bert", input=["Hi"] * 2049), 400, "2048"),
            ("/v1/embeddings", dict(model="bert", input=["Hi", "a" * 100]), 400, "context_length_exceeded"),
        ]
        for path, fields, status, cause in refusals:
            response = http.post(path, json=ask | fields)
            assert response.status_code == status
            assert cause in response.text
    assert hub.asked == []
    assert any(" 404 " in line and "model=org/other" in line for line in lines)


def test_the_draft_model_is_for_the_first_text_model(tiny, tmp_path):
    folders = encoder(tmp_path / "bert"), tiny(tokenizer=True), tiny("qwen3", tokenizer=True)
    options = replace(OPTIONS, draft_model=tiny(tokenizer=True))
    _, first, second = open_catalog({str(folder): [folder.name] for folder in folders}, options).models
    assert len(first.memory.footprints) == 2
    assert len(second.memory.footprints) == 1


def test_a_model_whose_files_have_changed_is_not_run_with_its_earlier_tokenizer(tiny, tmp_path):
    folder = shutil.copytree(tiny(tokenizer=True), tmp_path / "model")
    [served] = open_catalog({str(folder): ["tuned"]}, OPTIONS).models
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="Start the server again"):
        served.load()
