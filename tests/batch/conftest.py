import json

import pytest

import orbitquant

FLAGS = "--calibration", "none", "--threads", 1


@pytest.fixture(scope="package")
def model(tiny):
    return orbitquant.load(tiny(tokenizer=True), calibration="none", threads=1)


@pytest.fixture
def job(tiny, tmp_path):
    """Writes the input, given as bytes or as requests, and gives the command. Its output is tmp_path / "out"."""

    def command(requests, *flags, model=None):
        content = requests if isinstance(requests, bytes) else "".join(f"{json.dumps(r)}\n" for r in requests).encode()
        (tmp_path / "in.jsonl").write_bytes(content)
        paths = "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out"
        return list(map(str, ("batch", "--model", model or tiny(tokenizer=True), *paths, *FLAGS, *flags)))

    return command


def results(folder):
    return {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in sorted(folder.glob("*.json"))}


def stamps(folder):
    """They change if a result is written again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("[!.]*")}
