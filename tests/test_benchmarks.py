"""The benchmarks still run and report. No time is asserted."""

import json

import pytest

from benchmarks import (
    attention,
    cache_quality,
    constraints,
    conversations,
    draft_heads,
    end_to_end,
    families,
    first_use,
    kernels,
    long_context,
    long_steps,
    memory,
    peers,
    quality,
    serving,
    shared_cores,
    speculation,
    startup,
    switches,
)
from benchmarks.tuning import combine_winners
from orbitquant.kernels.cuda import Tuning
from orbitquant.runtime.engine.draft_record import DraftingTimes
from orbitquant.runtime.engine.step_times import StepTimes


@pytest.fixture
def tables(tmp_path, device):
    def run(benchmark, *flags):
        flags += "--device", device, "--runs", 1, "--sweep-mb", 1, "--json", tmp_path / "report.json"
        benchmark.main(list(map(str, flags)))
        return json.loads((tmp_path / "report.json").read_text())["tables"]

    return run


def test_end_to_end(tables):
    found = tables(end_to_end, "--model", "tiny", "--prompt", 4, "--long", 8, "--new", 32)
    assert [row["contender"] for row in found["Long context"]] == ["orbitquant", "reading memory"]
    assert "Transformers BF16" in [row["contender"] for row in found["Short context"]]


def test_conversations(tables):
    found = tables(conversations, "--model", "tiny", "--system", 40, "--long", 600)
    assert [row["cached"] for row in found["Two conversations"][:3]] == [0, 0, 40 + 20 + 31]
    assert found["Beside a long prefill"] and len(found["A lone request"]) == 2


@pytest.mark.parametrize("device", ["cpu"])
def test_startup(tables, tiny):
    found = tables(startup, "--model", tiny(tokenizer=True), "--small", "")
    assert [row["what"] for row in found["Starting"]] == ["import torch", "--help", "first token"]


@pytest.mark.parametrize("device", ["cpu"])
def test_first_use(tables):
    shape = ("--layers", 1, "--width", 128, "--experts", 4, "--chosen", 2, "--vocabulary", 2048)
    figures = {row["what"]: row["value"] for row in tables(first_use, *shape)["First use"]}
    assert figures["peak on the host, GB"] > figures["bound, GB"] > figures["result, GB"] > 0


def test_constraints(tables, tiny):
    rows = tables(constraints, "--model", tiny(tokenizer=True), "--new", 4)["Constraints"]
    assert [row["tokens"] for row in rows] == [4] * 5


def test_draft_heads(tables, monkeypatch):
    monkeypatch.setattr(DraftingTimes, "seconds", lambda *_: 0.0)
    monkeypatch.setattr(StepTimes, "seconds", lambda *_: 1.0)
    *usual, never, _ = tables(draft_heads, "--model", "tiny-mtp", "--new", 48)["Draft heads"]
    assert all(0.6 < row["drafts held"] < 0.9 for row in usual) and never["drafts held"] == 0


def test_speculation(tables, tiny, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text('{"id": "hi", "prompt": "Hi Hi Hi"}\n\n')
    folder = tiny(tokenizer=True)
    [row] = tables(speculation, prompts, "--model", folder, "--draft-model", folder, "--new", 12)["Speculation"]
    assert row["prompt"] == "hi" and row["draft: tokens a step"] >= 1


def test_families(tables, tiny):
    rows = tables(families, "--pairs", f"{tiny('qwen3_5_moe_text', vocab_size=4352)}:tiny", "--prompt", 4, "--new", 2)
    assert [row["share"] == 1 for row in rows["Families"]] == [False, True]


@pytest.mark.parametrize("device", ["cpu"])
def test_shared_cores(tables):
    rows = tables(shared_cores, "--model", "tiny", "--busy", 1, "--new", 4, "--threads", 2)["Shared cores"]
    assert set(rows[0]) >= {"1 threads", "2 threads"}


def test_a_peer_races_with_its_fastest_settings(tmp_path):
    program = tmp_path / "llama-bench"
    rate = 'case "$*" in *"-fa 0 -p 8"*) r=9;; *q8_0*-gp*) r=7;; *) r=1;; esac'
    program.write_text(f"#!/bin/sh\n{rate}\nprintf '[\\n{{\"avg_ts\": %s}}]' $r\n")
    program.chmod(0o755)
    field = peers.fastest_settings([program], [tmp_path / "q4.gguf"], threads=1, prompt=8, new=2)
    assert {name.partition("q4, ")[2]: turn() for name, turn in field.items()} == {
        "plain attention": {"prefill/s": 9, "decode/s": 1},
        "flash attention, q8_0": {"prefill/s": 1, "decode/s": 7},
    }


def test_switches(tables):
    rows = tables(switches, "--model", "tiny", "--positions", 4, "--new", 2)["Switches"]
    assert len(rows) == 7 and rows[0]["relative speed"] == 1


def test_quality(tables, tiny, tmp_path):
    (text := tmp_path / "text.txt").write_text("A short text to measure on.")
    flags = "--ways", "w4a8:none:5", "w8:none", "--head-steps", 1, "--new", 2
    found = tables(quality, "--model", tiny(tokenizer=True), "--text", text, *flags)
    narrow, wide = found["Quality"]
    assert all(0 < wide[name] < min(0.05, narrow[name]) for name in ("KL on the text", "KL on chat and code"))
    assert 0 < narrow["head's copy, MB"] < narrow["MB"] / 2
    assert found["Selected head"][0]["runs that differ"] == 0


def test_cache_quality(tables, tiny, tmp_path):
    (text := tmp_path / "text.txt").write_text("A short text to measure on.")
    folder = tiny(tokenizer=True)
    rows = tables(cache_quality, "--model", folder, "--quantized", folder, "--text", text, "--positions", 20)["Cache"]
    unquantized, int8, bf16, difference = (row["mean KL"] for row in rows)
    assert 0 < unquantized < int8 and difference == pytest.approx(int8 - bf16, abs=1e-6)


def test_kernels(tables):
    found = tables(kernels, "--model", "tiny")
    assert list(found) == ["gemv", "rms-quant", "sampler"] and all(found.values())


def test_attention(tables):
    found = tables(attention, "--model", "tiny", "--positions", 300, "--rows", 1, 4)
    assert [row["rows"] for row in found["Step"] if row["kernel"] == "INT8"] == [1, 4] and len(found["Prompt"]) == 2


def test_long_steps(tables):
    short, long = tables(long_steps, "--models", "tiny", "--positions", 8, 40, "--new", 2)["Long steps"]
    assert (short["positions"], long["positions"]) == (8, 40)
    assert long["against the shortest"] == pytest.approx(long["ms a step"] / short["ms a step"])


def test_long_context(tables, tiny):
    hybrid = tiny("qwen3_5_moe_text", vocab_size=4352)
    rows = tables(long_context, "--models", "tiny", hybrid, "--positions", 140, "--new", 3)["Long context"]
    assert [row["reuse is exact"] for row in rows] == [True, True]


def test_the_gemv_at_a_width_that_is_no_multiple_of_128(tables):
    rows = tables(kernels, "--model", "smollm2-360m", "--only", "gemv")["gemv"]
    assert [row["rows"] for row in rows if row["kernel"] == "torch INT4"] == [1, 2, 4, 8]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_memory(tables):
    assert [row["profile"] for row in tables(memory, "--model", "tiny", "--new", 2)["Memory"]] == ["fast", "memory"]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_serving(tables, tiny):
    pytest.importorskip("fastapi")
    found = tables(serving, "--model", tiny(tokenizer=True), "--new", 4, "--visits", 10)
    assert len(found["Whole requests"]) == 3


def test_the_best_tuning_takes_the_quickest_value_of_each_field():
    times = {"default": 1, "long prefetch": 0.97, "no prefetch": 0.9, "two blocks": 0.995, "full head": 0.98}
    assert combine_winners(times) == Tuning(prefetch_percent=0, selected_head=False)
