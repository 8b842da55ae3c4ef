"""Checkpoints as each format version wrote them, with their logits then. Add to `stored/`, and never change it."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

import orbitquant
from orbitquant.quantized_format import FORMAT_VERSION
from tests.backends import ORACLE, named_backend, relative_error

STORED = Path(__file__).with_name("stored")
LOGITS = load_file(STORED / "logits.safetensors")
IDS = list(range(3, 11))


def test_the_current_version_has_a_stored_checkpoint():
    assert f"v{FORMAT_VERSION}-w4a8" in LOGITS


@pytest.mark.parametrize("name", LOGITS)
def test_a_stored_checkpoint_opens_and_means_the_same(name):
    weights_alone = orbitquant.load(STORED / name, recipe="none", backend="torch", dtype="fp32", device="cpu")
    assert relative_error(weights_alone.logits(IDS), LOGITS[name]) < 1e-4
    assert orbitquant.load(STORED / name, device="cpu").generate(IDS, max_new_tokens=2).fallbacks == []


def test_cuda_kernels_share_an_input_between_4_and_8_bit_matrices():
    models = (orbitquant.load(STORED / "v1-w4a8", backend=backend) for backend in (named_backend("emulator"), ORACLE))
    assert relative_error(*(model.logits(IDS) for model in models)) < 0.02
