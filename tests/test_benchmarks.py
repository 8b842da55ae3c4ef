"""The benchmarks still run and report. No time is asserted."""

import json

from benchmarks import end_to_end, harness, quality, switches


def tables(benchmark, tmp_path, *flags):
    benchmark.main([*map(str, flags), "--device", "cpu", "--runs", "1", "--json", str(tmp_path / "report.json")])
    return json.loads((tmp_path / "report.json").read_text())["tables"]


def test_end_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "LARGER_THAN_CACHE_BYTES", 1 << 20)
    found = tables(end_to_end, tmp_path, "--model", "tiny", "--prompt", 4, "--long", 8, "--new", 32)
    assert [row["contender"] for row in found["Long context"]] == ["orbitquant", "reading memory"]
    assert "Transformers BF16" in [row["contender"] for row in found["Short context"]]


def test_switches(tmp_path):
    rows = tables(switches, tmp_path, "--model", "tiny", "--positions", 4, "--new", 2)["Switches"]
    assert len(rows) == 7 and rows[0]["relative speed"] == 1


def test_quality(tiny, tmp_path):
    (text := tmp_path / "text.txt").write_text("A short text to measure on.")
    flags = "--model", tiny(tokenizer=True), "--text", text, "--ways", "w8:none", "--head-steps", 1
    found = tables(quality, tmp_path, *flags)
    assert 0 < found["Quality"][0]["KL"] < 0.05 and found["Selected head"][0]["runs that differ"] == 0
