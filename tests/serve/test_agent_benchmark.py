"""The agent's benchmark still runs and reports. No time is asserted."""

import contextlib

import pytest

import orbitquant
from benchmarks import agent
from tests.serve.conftest import serving


@pytest.fixture
def start(tiny, empty_cache):
    """Starts a server in this process, and gives its client."""

    @contextlib.contextmanager
    def started():
        folder = tiny(tokenizer=True, vocab_size=4352)
        options = dict(calibration="none", device="cpu", threads=1, disk_cache=1)
        with orbitquant.load(folder, **options) as model, serving(model, 1) as address:
            yield agent.Client(int(address.rpartition(":")[2]))

    return started


def test_later_turns_and_a_new_conversation_report_what_they_reuse(start, monkeypatch):
    monkeypatch.setattr(agent, "REPLY_TOKENS", 2)
    with start() as client:
        rows = agent.conversations({"ours": client}, runs=1, system_words=40, turns=2, result_words=4)
    assert [row["step"] for row in rows] == ["turn 1", "turn 2", "new conversation"]
    for row in rows[1:]:
        assert row["prompt"] > row["shared"] > 400
        assert row["reused"] >= 0.98 * row["shared"]


def test_a_restart_reports_what_it_restores(start):
    assert agent.after_a_restart(start, tokens=300, runs=1)["restored"] >= 256
