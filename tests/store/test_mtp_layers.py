"""An MTP layer is stored with its model, and a cached copy of an earlier release gains it."""

import json
import shutil

import pytest
import torch

import orbitquant
from orbitquant import InputError
from orbitquant.files import MANIFEST, locked_folder, sha256
from orbitquant.runtime.quantize.job import QuantizeJob
from orbitquant.runtime.store.cache_layout import copies_folder
from orbitquant.runtime.store.sources import open_folder
from orbitquant.runtime.verify.provenance import open_source
from tests.draft_heads import with_mtp

ASK = dict(seed=1, max_new_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    return with_mtp(tiny("qwen3_5_moe_text", tokenizer=True), tmp_path_factory.mktemp("mtp") / "model")


def as_an_earlier_release(name):
    """Caches a model without its MTP layer, and returns the tokens that it gives."""
    description = QuantizeJob._description

    def earlier_description(*given):
        return {key: value for key, value in description(*given).items() if key != "draft_head"}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("orbitquant.runtime.store.opening.MTP_PREFIX", "no tensor has this prefix")
        patch.setattr(QuantizeJob, "_description", earlier_description)
        model = orbitquant.load(name, calibration="none", speculation=False)
    return model.generate("Hi", **ASK).token_ids


def head_weights(model):
    folder = model.placed.folder
    return [folder.checkpoint.weight(linear).dequantize() for linear in folder.architecture.draft_head.linears()]


def test_calibration_keeps_the_layer_and_gives_the_model_the_same_weights_as_without(tiny, source, empty_cache):
    model, plain = orbitquant.load(source), orbitquant.load(tiny("qwen3_5_moe_text", tokenizer=True))
    assert model.network.draft_head and plain.network.draft_head is None
    assert torch.equal(model.logits([5, 6, 7]), plain.logits([5, 6, 7]))


def test_a_cached_copy_gains_the_layer_and_keeps_its_files(source, empty_cache, monkeypatch, tmp_path):
    tokens = as_an_earlier_release(source)
    [copy] = copies_folder().iterdir()
    digests = {path: sha256(path) for path in copy.glob("*.safetensors")}

    assert open_source(open_folder(copy), None).architecture.draft_head
    with locked_folder(copy), pytest.warns(UserWarning, match="runs without an MTP layer"):
        assert orbitquant.load(source, calibration="none").network.draft_head is None
    model = orbitquant.load(source, calibration="none")
    assert model.network.draft_head and model.generate("Hi", **ASK).token_ids == tokens
    assert digests == {path: sha256(path) for path in digests} and list(copies_folder().iterdir()) == [copy]

    monkeypatch.setenv("ORBITQUANT_CACHE", str(tmp_path))
    assert all(map(torch.equal, head_weights(model), head_weights(orbitquant.load(source, calibration="none"))))


def test_a_hub_model_gains_the_layer_only_from_a_source_that_is_at_hand(source, hub, tmp_path):
    hub.publish("some/model", source)
    tokens = as_an_earlier_release("some/model")
    shutil.move(tmp_path / "downloads", tmp_path / "elsewhere")
    hub.asked.clear()
    model = orbitquant.load("some/model", calibration="none")
    assert model.network.draft_head is None and model.generate("Hi", **ASK).token_ids == tokens

    shutil.rmtree(tmp_path / "downloads", ignore_errors=True)
    shutil.move(tmp_path / "elsewhere", tmp_path / "downloads")
    assert orbitquant.load("some/model", calibration="none").network.draft_head and not hub.asked
    [copy] = copies_folder().iterdir()
    assert json.loads((copy / MANIFEST).read_text())["draft_head"] is True


@pytest.mark.parametrize(
    "change, complaint",
    [
        (lambda tensors: tensors.pop("mtp.norm.weight"), "lacks the tensor mtp.norm.weight"),
        (lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(64, 64)}), "mtp.fc.weight"),
        (lambda tensors: tensors["mtp.fc.weight"].fill_(torch.nan), "mtp.fc.weight holds NaN"),
        (lambda tensors: tensors.update({"mtp.gain": torch.ones(1)}), "such as mtp.gain"),
    ],
)
def test_a_damaged_tensor_is_named(tiny, tmp_path, change, complaint):
    folder = with_mtp(tiny("qwen3_5_text", tokenizer=True), tmp_path / "model", change)
    with pytest.raises(InputError, match=complaint):
        orbitquant.load(folder, calibration="none")
