"""What loads, and what is refused instead of running wrongly."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file

import orbitquant
from orbitquant import InputError
from orbitquant.method.codebook import Codebook
from orbitquant.method.packing import pack
from orbitquant.method.rotation import Rotation
from orbitquant.method.rounding import round_to_codebook
from orbitquant.method.weights import Basis
from orbitquant.runtime.store.sources import open_folder
from tests.backends import ORACLE, named_backend, relative_error
from tests.tiny_models import edited_copy, random_ids, reference_logits, reference_model

EXACT = dict(backend="torch", dtype="fp32", device="cpu")
IDS = random_ids(12)


@pytest.fixture(params=["llama-w4a4", "qwen3-w4a4"])
def golden(request, shared):
    return shared / "golden/orbitquant" / request.param


@pytest.mark.parametrize(
    "folder, options, name, tolerance",
    [
        ("source", dict(recipe="none", **EXACT), "logits_source", 1e-4),
        ("quantized", EXACT, "logits", 1e-4),
        ("source", dict(recipe="w4a4", calibration="none", **EXACT), "logits", 1e-4),
        ("quantized", dict(recipe="none", **EXACT), "logits_no_activation_quant", 1e-4),
        ("quantized", dict(recipe="w4a8", backend="native"), "logits_no_activation_quant", 0.05),
    ],
)
def test_golden_logits(golden, folder, options, name, tolerance):
    expected, model = load_file(golden / "expected.safetensors"), orbitquant.load(golden / folder, **options)
    for ids, logits, prefill in zip(expected["input_ids"], expected[name], (1, 13), strict=True):
        assert relative_error(model.logits(ids, prefill=prefill), logits) < tolerance


def test_w4a4_without_calibration_has_the_codes_of_the_pypi_package(golden):
    ours = orbitquant.load(golden / "source", recipe="w4a4", calibration="none").placed.folder
    theirs = open_folder(golden / "quantized")
    quantized = list(filter(theirs.checkpoint.is_quantized, theirs.architecture.linears()))
    assert len(quantized) == 14
    for linear in quantized:
        mine, expected = ours.checkpoint.weight(linear), theirs.checkpoint.weight(linear)
        assert torch.equal(mine.data, expected.data) and torch.equal(mine.scales, expected.scales)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("widths", [[2], [3], [6], [8], [4, 2, 8, 3, 6]], ids=str)
def test_pypi_checkpoints_of_any_bit_widths_load(tiny, tmp_path, widths, version):
    restored = {}

    def quantize(tensors):
        for index, name in enumerate(sorted(name for name in tensors if name.endswith("_proj.weight"))):
            matrix, bits, module = tensors.pop(name), widths[index % len(widths)], name.removesuffix(".weight")
            basis = Basis(Rotation.draw(matrix.shape[1], seed=7))
            weight = round_to_codebook(matrix, basis, Codebook.solve(matrix.shape[1], bits, version))
            tensors[f"{module}.packed_weight_indices"] = pack(weight.codes().flatten(), bits)
            tensors[f"{module}.row_norms"], restored[name] = weight.scales, basis.original_weights(weight.dequantize())

    settings = dict(quant_method="orbitquant", weight_bits=widths[0], rotation_seed=7, codebook_version=version)
    folder = edited_copy(
        tiny(), tmp_path / "packed", tensors=quantize, config=lambda c: c.update(quantization_config=settings)
    )
    expected = reference_logits(edited_copy(tiny(), tmp_path / "plain", tensors=lambda t: t.update(restored)), IDS)
    assert relative_error(orbitquant.load(folder, recipe="none", **EXACT).logits(IDS), expected) < 1e-4
    oracle = orbitquant.load(folder, recipe="w4a8", backend=ORACLE).logits(IDS[:4])
    for backend in ("native", named_backend("emulator")):
        model = orbitquant.load(folder, recipe="w4a8", backend=backend, kv="bf16")  # The oracle's cache.
        assert relative_error(model.logits(IDS[:4]), oracle) < 0.02
    assert relative_error(oracle, expected[:4]) < 0.1


@pytest.mark.parametrize(
    "settings, cause",
    [
        (dict(quant_method="mxfp4"), "'mxfp4', which is not read. Use the unquantized model"),
        (dict(quant_method="orbitquant", smoothing=0.5), "smoothing"),
        (dict(quant_method="orbitquant", codebook_version=3), "codebook_version"),
    ],
)
def test_foreign_quantization_is_refused_by_name(tiny, tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        orbitquant.load(
            edited_copy(tiny(), tmp_path / "model", config=lambda c: c.update(quantization_config=settings))
        )


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    "edit, cause",
    [
        (lambda t: t.pop(f"{UP}.weight"), f"lacks the tensor {UP}"),
        (lambda t: t.update({f"{UP}.weight_scale": torch.ones(1)}), "weight_scale"),
        (lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"].to(torch.float8_e4m3fn)}), "F8_E4M3"),
        (lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"].T.contiguous()}), r"\[64, 160\]"),
    ],
)
def test_every_tensor_is_accounted_for(tiny, tmp_path, edit, cause):
    with pytest.raises(InputError, match=cause):
        orbitquant.load(edited_copy(tiny(), tmp_path / "model", tensors=edit))


@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:9000])]
)
def test_a_missing_or_cut_shard_is_named(tiny, tmp_path, damage):
    reference_model(tiny()).save_pretrained(tmp_path, max_shard_size="300KB")
    assert (
        relative_error(orbitquant.load(tmp_path, recipe="none", **EXACT).logits(IDS), reference_logits(tiny(), IDS))
        < 1e-4
    )
    damage(shard := sorted(tmp_path.glob("*.safetensors"))[1])
    with pytest.raises(InputError, match=shard.name):
        orbitquant.load(tmp_path)


def test_a_header_of_odd_length_loads(tiny, tmp_path):
    folder = edited_copy(tiny(), tmp_path / "model")
    stored = (folder / "model.safetensors").read_bytes()
    length = int.from_bytes(stored[:8], "little")
    (folder / "model.safetensors").write_bytes(
        (length + 1).to_bytes(8, "little") + stored[8:][:length] + b" " + stored[8 + length :]
    )
    assert torch.equal(*(orbitquant.load(each, recipe="none").logits(IDS) for each in (folder, tiny())))


def test_odd_widths_and_vocabularies_run_on_the_kernels(tiny):
    folder = tiny(
        hidden_size=288, intermediate_size=203, num_attention_heads=2, head_dim=80, vocab_size=50257, spread=0.05
    )
    model = orbitquant.load(folder, calibration="none", backend="native")
    assert all(map(model.placed.folder.checkpoint.is_quantized, model.network.architecture.linears()))
    dequantized = orbitquant.load(model.placed.folder.path, recipe="none", **EXACT)
    assert relative_error(model.logits(IDS, prefill=9), dequantized.logits(IDS)) < 0.05


def test_no_code_or_pickle_in_a_folder_is_run(tiny, tmp_path):
    marker, auto_map = tmp_path / "ran", {"AutoConfig": "custom.Config", "AutoTokenizer": ["custom.Tokenizer", None]}
    folder = edited_copy(tiny(tokenizer=True), tmp_path / "model", config=lambda c: c.update(auto_map=auto_map))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"auto_map": auto_map}))
    (folder / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    assert orbitquant.load(folder).generate("a", max_new_tokens=1, ignore_eos=True).token_ids and not marker.exists()

    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(InputError, match="safetensors"):
        orbitquant.load(folder)


def test_the_first_use_cache_is_reused_until_the_source_changes(tiny, tmp_path, capfd, empty_cache):
    folder = edited_copy(tiny(), tmp_path / "model")
    first = orbitquant.load(folder).placed.folder.path
    assert "Quantizing" in capfd.readouterr().err
    assert orbitquant.load(folder).placed.folder.path == first and capfd.readouterr().err == ""
    assert orbitquant.load(folder, calibration="none").placed.folder.path != first

    changed = edited_copy(folder, tmp_path / "changed", tensors=lambda t: t[f"{UP}.weight"].neg_())
    shutil.copyfile(changed / "model.safetensors", folder / "model.safetensors")
    assert orbitquant.load(folder).placed.folder.path != first


def test_w8_on_fewer_bits_is_refused(tiny):
    with pytest.raises(InputError, match="cannot run as w8"):
        orbitquant.load(orbitquant.load(tiny()).placed.folder.path, recipe="w8")
