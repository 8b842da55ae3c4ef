"""Lines of `orbitquant batch` that ask for vectors."""

import base64
import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.batch.conftest import results, stamps
from tests.embed.embedders import write

LINES = [
    {"id": "one", "input": "Hello", "metadata": {"page": 3}},
    {"id": "several", "input": ["a", "bc"], "dimensions": 4},
    {
        "custom_id": "openai",
        "url": "/v1/embeddings",
        "body": {"model": "m", "input": "Hi", "encoding_format": "base64"},
    },
]


@pytest.fixture
def batch(cli, bert, tmp_path):
    def run(lines, model=bert):
        (tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        status, _, err = cli("batch", "--model", model, "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out")
        return status, err

    return run


def test_each_line_gets_its_vectors_and_a_rerun_skips_it(batch, model, tmp_path):
    status, err = batch(LINES[:2])
    assert (status, err.splitlines()[-1]) == (0, "2 written, 0 skipped, 0 refused, 0 failed.")
    before = stamps(tmp_path / "out")
    status, err = batch(LINES)
    assert (status, err.splitlines()[-1]) == (0, "1 written, 2 skipped, 0 refused, 0 failed.")
    assert before.items() <= stamps(tmp_path / "out").items()

    found = results(tmp_path / "out")
    assert_close(torch.tensor(found["one"]["embeddings"]), model.embed(["Hello"]))
    assert_close(torch.tensor(found["several"]["embeddings"]), model.embed(["a", "bc"], dimensions=4))
    decoded = np.frombuffer(base64.b64decode(found["openai"]["embeddings"][0]), "<f4")
    assert_close(torch.tensor(decoded), model.embed(["Hi"])[0])
    assert found["one"]["metadata"] == {"page": 3}
    assert found["several"]["prompt_tokens"] == 7


def test_a_bad_line_fails_alone(batch):
    lines = [{"input": ["a", "x" * 99]}, {"input": "a", "dimensions": 99}, {"prompt": "Hi"}, {"input": "a", "seed": 1}]
    status, err = batch([*lines, {"input": "a"}])
    assert status == 2
    assert "line 1: the input at index 1 has 101 tokens" in err
    assert "line 2: dimensions is 99" in err
    assert "is an embedding model" in err
    assert "line 4: 'seed' is not supported" in err
    assert "1 written, 0 skipped, 4 refused" in err


def test_a_result_of_another_text_or_pooling_is_not_taken(batch, editable):
    batch(LINES[:1], editable)
    assert "is not the result of this request" in batch([LINES[0] | {"input": "Bye"}], editable)[1]
    write(editable, "1_Pooling/config.json", {"pooling_mode": "cls"})
    assert "is not the result of this request" in batch(LINES[:1], editable)[1]
