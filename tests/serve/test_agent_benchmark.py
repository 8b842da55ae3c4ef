"""The agent's benchmark still runs and reports. No time is asserted."""

import orbitquant
from benchmarks import agent
from tests.serve.conftest import serving


def test_later_turns_and_a_new_conversation_report_what_they_reuse(tiny, monkeypatch):
    monkeypatch.setattr(agent, "REPLY_TOKENS", 2)
    options = dict(calibration="none", device="cpu", threads=1)
    with orbitquant.load(tiny(tokenizer=True), **options) as model, serving(model, 1) as address:
        client = agent.Client(int(address.rpartition(":")[2]))
        rows = agent.conversations({"ours": client}, runs=1, system_words=40, turns=2, result_words=4)
    assert [row["step"] for row in rows] == ["turn 1", "turn 2", "new conversation"]
    for row in rows[1:]:
        assert row["prompt"] > row["shared"] > 400
        assert row["reused"] >= 0.98 * row["shared"]
