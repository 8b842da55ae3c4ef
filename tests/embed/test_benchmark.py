import json

from benchmarks import embeddings


def test_the_benchmark_reports_each_workload(bert, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("one two three four " * 4)
    flags = [text, "--model", bert, "--texts", 2, "--words", 5, "--runs", 1, "--json", tmp_path / "report.json"]
    embeddings.main(list(map(str, flags)))
    rows = json.loads((tmp_path / "report.json").read_text())["tables"]["Embeddings"]
    assert len(rows) == 3
    assert all(row["orbitquant: texts/s"] > 0 for row in rows)
