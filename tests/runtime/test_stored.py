"""Checkpoints as each format version wrote them, with their logits then. Add to `stored/`, and never change it."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import orbitquant
from orbitquant.files import MANIFEST
from orbitquant.formats.manifest import FORMAT_VERSION, read_manifest, write_manifest
from tests.backends import ORACLE, named_backend, relative_error

STORED = Path(__file__).with_name("stored")
LOGITS = load_file(STORED / "logits.safetensors")
# These were converted from earlier ones, so they hold the same weights.
CONVERTED = {"v3-w4a8": "v2-w4a8", "v3-w8": "v1-w8"}
LOGITS |= {name: LOGITS[earlier] for name, earlier in CONVERTED.items()}
IDS = list(range(3, 11))


def test_the_current_version_has_a_stored_checkpoint():
    assert f"v{FORMAT_VERSION}-w4a8" in LOGITS


@pytest.mark.parametrize("name", LOGITS)
def test_a_stored_checkpoint_opens_and_means_the_same(name):
    weights_alone = orbitquant.load(STORED / name, recipe="none", backend="torch", dtype="fp32", device="cpu")
    assert relative_error(weights_alone.logits(IDS), LOGITS[name]) < 1e-4
    assert orbitquant.load(STORED / name, device="cpu").generate(IDS, max_new_tokens=2).fallbacks == []


@pytest.mark.parametrize("backend", ["native", "torch", "emulator"])
@pytest.mark.parametrize("name", CONVERTED)
def test_tiled_weights_give_the_bits_of_row_major_ones(name, backend):
    backend = named_backend(backend) if backend == "emulator" else backend
    tiled = orbitquant.load(STORED / name, backend=backend, full_head=False)
    row_major = orbitquant.load(STORED / CONVERTED[name], backend=backend, full_head=False)
    assert torch.equal(tiled.logits(IDS[:2]), row_major.logits(IDS[:2]))
    assert torch.equal(tiled.network.head.coarse.matrix.data, row_major.network.head.coarse.matrix.data)


def test_an_encoding_of_a_later_release_is_refused_by_name(tmp_path):
    folder = shutil.copytree(STORED / "v3-w8", tmp_path / "model")
    manifest = read_manifest(folder)
    manifest["stacks"]["model.embed_tokens"]["encoding"] = "lattice2"
    (folder / MANIFEST).unlink()
    write_manifest(folder, manifest)
    with pytest.raises(orbitquant.InputError, match=r"lattice2.*Upgrade"):
        orbitquant.load(folder)


def test_cuda_kernels_share_an_input_between_4_and_8_bit_matrices():
    models = (orbitquant.load(STORED / "v1-w4a8", backend=backend) for backend in (named_backend("emulator"), ORACLE))
    assert relative_error(*(model.logits(IDS) for model in models)) < 0.02
