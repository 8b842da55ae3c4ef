import contextlib
import socket
import threading
import time

import httpx
import openai
import pytest
import torch

import orbitquant
from orbitquant.runtime.engine.step_queue import StepQueue
from orbitquant.runtime.serve.app import create_app
from orbitquant.runtime.serve.catalog import Catalog, Listing
from orbitquant.runtime.serve.pool import ModelPool
from orbitquant.runtime.serve.served_model import MemoryNeed, ServedModel
from orbitquant.runtime.serve.server import Server
from orbitquant.runtime.text.model import TextModel

MAX_QUEUE = 2


@pytest.fixture(scope="package")
def model(tiny):
    return orbitquant.load(tiny(tokenizer=True), calibration="none", max_length=256, threads=1)


class BorrowedModel(ServedModel):
    """A model that a test has loaded, and that outlives the server."""

    def unload(self, model):
        pass


def borrowed(model, name="org/tiny"):
    prompter = model.prompter if isinstance(model, TextModel) else None
    served = BorrowedModel(name, model.max_length, prompter, MemoryNeed(torch.device("cpu")), lambda: model)
    return Listing([name], served)


@contextlib.contextmanager
def running_server(model, max_queue, *, pool=None, **options):
    """Serves a loaded model or a Catalog. Gives the address, the server and the thread that runs it."""
    catalog = model if isinstance(model, Catalog) else Catalog([borrowed(model)])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # A client that stops reading soon fills it.
        app = create_app(catalog, pool or ModelPool(catalog.models), max_queue=max_queue, **options)
        server = Server(app, closing_timeout_s=60, log_config=None)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", server, thread
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def serving(model, max_queue, **options):
    with running_server(model, max_queue, **options) as (address, _, _):
        yield address


@pytest.fixture(scope="module")
def url(model):
    with serving(model, MAX_QUEUE) as address:
        yield address


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        yield client


def client_of(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=direct)


@pytest.fixture(scope="module")
def client(url):
    with client_of(url) as client:
        yield client


@pytest.fixture
def resume(monkeypatch):
    """Until this event is set, requests take their rows and first tokens but get no further."""
    resumed = threading.Event()
    advance = StepQueue.advance
    monkeypatch.setattr(StepQueue, "advance", lambda *arguments: not resumed.wait(0.005) or advance(*arguments))
    yield resumed
    resumed.set()


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found
