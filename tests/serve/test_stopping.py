"""The server ends when it is told to, whatever its clients and its model are doing, and when its model has failed."""

import contextlib
import json
import signal
import subprocess
import sys

import httpx
import pytest

from orbitquant.runtime.engine.scheduler import Scheduler
from orbitquant.runtime.serve.protocols.openai_format import ChoicesWriter
from orbitquant.runtime.serve.server import Server
from tests.serve.conftest import running_server, wait_until
from tests.serve.test_traffic import LONG, PATH, load, sent

# Runs the command, with `{fault}` in place of every prefill from the first client's on.
WITH_A_FAULT = """
import threading
from orbitquant.runtime.cli.main import main
from orbitquant.runtime.engine.decoder import Decoder

prefill = Decoder.prefill

def broken(*_):
    {fault}

def break_for_good(decoder, sequence, end):
    if threading.current_thread().name == "scheduler":
        Decoder.prefill = broken
        broken()
    return prefill(decoder, sequence, end)

Decoder.prefill = break_for_good
main()
"""


@contextlib.contextmanager
def command_with(fault, folder):
    flags = "--device", "cpu", "--recipe", "none", "--port", "0", "--threads", "1"
    command = [sys.executable, "-c", WITH_A_FAULT.format(fault=fault), "serve", "--model", folder, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving ")).split()[-1].removesuffix("/v1")
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                yield server, url, http
        finally:
            server.kill()


@pytest.mark.parametrize(
    "signals, status", [([signal.SIGTERM], -signal.SIGTERM), ([signal.SIGINT, signal.SIGINT], 130)], ids=["term", "int"]
)
def test_a_signal_ends_every_request_and_the_process_during_an_endless_prefill(tiny, signals, status):
    with (
        command_with("threading.Event().wait()", tiny(tokenizer=True)) as (server, url, http),
        http.stream("POST", PATH, json=LONG | dict(stream=True)) as stream,
        sent(url, LONG) as whole,
        sent(url, LONG, withheld=1) as unfinished,
    ):
        wait_until(lambda: load(http) == (1, 2))
        server.send_signal(signals[0])
        [chunk] = [line for line in stream.iter_lines() if line.startswith("data: ")]
        for later in signals[1:]:
            server.send_signal(later)
        assert json.loads(chunk.removeprefix("data: "))["error"]["code"] == "server_shutting_down"
        assert whole.recv(12) == unfinished.recv(12) == b"HTTP/1.1 503"
        assert server.wait(60) == status
        loaded, *requests = server.stderr
        assert loaded.startswith("Loaded ")
        assert [line.split()[1:4] for line in requests] == [["POST", PATH, "503"]] * 3


def test_a_fault_that_lasts_ends_the_process_with_a_failure(tiny):
    with command_with("raise RuntimeError('CUDA error: launch failure')", tiny(tokenizer=True)) as (server, _, http):
        assert http.post(PATH, json=LONG).status_code == 500
        assert server.wait(60) == 1
        assert server.stderr.readlines()[-1].startswith("error: the model can no longer run (CUDA error: launch fail")


def test_a_client_that_stopped_reading_does_not_hold_the_server(model, monkeypatch, caplog):
    monkeypatch.setattr(ChoicesWriter, "chunk", lambda *_: {"text": "a" * 100_000})
    with running_server(model, 0) as (url, server, thread), sent(url, LONG | dict(stream=True)):
        wait_until(lambda: any(each.flow.write_paused for each in list(server.server_state.connections)))
        server.should_exit = True
        thread.join(60)
        assert not thread.is_alive() and not caplog.records


def test_health_fails_and_the_server_ends_once_the_schedulers_thread_has_died(model, monkeypatch):
    async def keep_going(*_):
        return False

    monkeypatch.setattr(Scheduler, "submit", lambda *_: None)
    monkeypatch.setattr(Scheduler, "run_until", lambda *_: 1 / 0)
    with running_server(model, 0) as (url, _, thread), httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
        with monkeypatch.context() as patch:
            patch.setattr(Server, "on_tick", keep_going)
            with sent(url, LONG):
                wait_until(lambda: http.get("/health").status_code == 503)
                assert http.get("/health").json()["status"] == "failed"
        thread.join(60)
        assert not thread.is_alive()
