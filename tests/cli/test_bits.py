"""`quantize --bits`, and the models that mix widths."""

import json

import pytest
import torch

import orbitquant
from benchmarks.folders import byte_tokenizer
from orbitquant.kernels.matrix import Format
from orbitquant.method.trellis import TRELLISES, Trellis
from orbitquant.runtime.quantize import outliers
from orbitquant.runtime.quantize.calibration import Calibration
from orbitquant.runtime.quantize.methods import METHODS
from orbitquant.runtime.quantize.nearest import NearestRounding
from orbitquant.runtime.quantize.widths import choose_widths
from orbitquant.runtime.store.sources import open_folder
from orbitquant.runtime.support.options import DEFAULT_BITS
from tests.backends import ORACLE, named_backend, relative_error
from tests.tiny_models import edited_copy, random_ids, reference_logits

IDS = random_ids(24)


@pytest.fixture
def quantized(cli, tmp_path):
    def make(source, bits, calibration="quick", *flags):
        output = tmp_path / f"{calibration}-{bits}"
        flags = "--calibration", calibration, "--bits", bits, *flags
        assert cli("quantize", "--model", source, "--output", output, *flags)[0] == 0
        return output

    return make


def widths(path):
    folder = open_folder(path)
    linears = [linear for layer in folder.architecture.layers for each in layer.projections for linear in each.linears]
    return {linear: Format.of(folder.checkpoint.weight(linear)).bits for linear in linears}


def mean_width(path):
    sizes = {linear: linear.outputs * linear.inputs for linear in widths(path)}
    return sum(sizes[linear] * bits for linear, bits in widths(path).items()) / sum(sizes.values())


@pytest.mark.parametrize("calibration", ["none", "quick"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_more_bits_bring_a_model_closer_to_its_source(quantized, tiny, family, calibration):
    source = tiny(family, spread=0.05)
    ids = random_ids(200)
    # With more room, every matrix that matters in so small a model gets its fifth bit, and the mix ties with 5 bits.
    folders = [quantized(source, bits, calibration) for bits in (3, 4, 4.2, 5)]
    three, four, mixed, five = map(mean_width, folders)
    assert (three, four, five) == (3, 4, 5) and 4.1 < mixed <= 4.2
    expected = reference_logits(source, ids)
    errors = [relative_error(orbitquant.load(each).logits(ids), expected) for each in folders]
    assert errors[0] > errors[1] > errors[2] > errors[3]


def test_first_use_mixes_widths(tiny):
    assert 4 < mean_width(orbitquant.load(tiny()).placed.folder.path) <= DEFAULT_BITS


def test_the_bits_go_to_the_matrix_that_matters(quantized, tiny, tmp_path):
    def mute_the_others(tensors):
        for name in ("0.self_attn.o_proj", "1.self_attn.o_proj", "0.mlp.down_proj"):
            tensors[f"model.layers.{name}.weight"] *= 0.01

    folder = quantized(edited_copy(tiny(), tmp_path / "source", tensors=mute_the_others), 4.4)
    found = {linear.name: bits for linear, bits in widths(folder).items()}
    assert (found["model.layers.1.mlp.down_proj"], found["model.layers.0.mlp.up_proj"]) == (5, 4)


def test_a_wide_matrix_that_does_not_fit_leaves_its_room_to_others(tiny):
    first, _ = layers = open_folder(tiny()).architecture.layers
    chosen = choose_widths(layers, 4.1, {first.mlp.up: 1e9, first.out: 1e6})
    assert (chosen[first.mlp.up.linears[0]], chosen[first.out.linears[0]]) == (4, 5)


@pytest.mark.parametrize("is_heard", [True, False])
def test_a_matrix_with_a_peak_gets_8_bits_if_its_rounding_does_harm(quantized, tiny, tmp_path, is_heard):
    source = tiny(tokenizer=True, num_hidden_layers=4)
    [letter] = byte_tokenizer().encode("e", add_special_tokens=False)

    def plant_a_peak(tensors):
        """One inner channel of the first MLP is huge for one token, and zero for all others."""
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][letter, 0] = 5
        tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
        for name in ("gate_proj", "up_proj"):
            tensors[f"model.layers.0.mlp.{name}.weight"][0] = 30 * torch.eye(64)[0]
        tensors["model.layers.0.mlp.down_proj.weight"][:, 0] = 0
        tensors["model.layers.0.mlp.down_proj.weight"] *= 1 if is_heard else 1e-6

    (text := tmp_path / "text.txt").write_text("The river rises in the hills and reaches the sea. " * 20)
    source = edited_copy(source, tmp_path / "source", tensors=plant_a_peak)
    folder = quantized(source, 4, "quick", "--calibration-file", text)
    wide = [linear.name for linear, bits in widths(folder).items() if bits == 8]
    assert wide == (["model.layers.0.mlp.down_proj"] if is_heard else [])
    assert 3.9 < mean_width(folder) <= 4


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_text, E2B"])
def test_outliers_run_beside_3_bits_on_every_back_end(quantized, tiny, monkeypatch, family):
    monkeypatch.setattr(outliers, "_SUSPECT_PEAK", 0)
    monkeypatch.setattr(outliers, "_OUTLIER_KL", 0)
    folder = quantized(tiny(family, spread=0.05), 3)
    assert set(widths(folder).values()) == {3, 8}
    assert family != "qwen3_moe" or any("experts" in each.name and bits == 8 for each, bits in widths(folder).items())
    expected = orbitquant.load(folder, backend=ORACLE, kv="int8").logits(IDS[:4])
    for backend in ("native", named_backend("emulator")):
        assert relative_error(orbitquant.load(folder, backend=backend).logits(IDS[:4]), expected) < 0.03


def test_one_trial_does_not_harm_another_through_a_shared_cache(tiny, monkeypatch):
    monkeypatch.setattr(outliers, "_SUSPECT_PEAK", 0)
    monkeypatch.setattr(outliers, "_MOST_SUSPECTS", 100)
    monkeypatch.setattr(outliers, "_OUTLIER_KL", 1e-3)
    source = open_folder(tiny("gemma4_text, E2B"))
    architecture = source.architecture
    nearest = NearestRounding(source.checkpoint, architecture, "w4a8", ORACLE)
    calibration = Calibration(architecture, nearest, METHODS["quick"], 4)
    damaged = architecture.layers[2].qkv

    def damage(layer, products):
        if products[0].projection.spec == damaged:
            products[0].projection.matrix.neg_()

    found = outliers.find_outliers(architecture, calibration.loader, calibration.embed([IDS]), damage, lambda _: None)
    assert found == [(damaged,)]


def test_verify_passes_an_intact_model_of_3_bits(cli, quantized, tiny):
    status, out, _ = cli("verify", "--model", quantized(tiny(spread=0.1), 3), "--json")
    assert status == 0 and json.loads(out)["limits"]["mean_kl"] == 1.5


def test_a_table_that_would_overflow_the_kernels_is_refused(quantized, tiny, monkeypatch):
    monkeypatch.setitem(TRELLISES, 4, Trellis((-100, *range(14), 100), deviation=16.0))
    folder = quantized(tiny(), 4, "none")
    with pytest.raises(orbitquant.InputError, match="stored table of trellis4 is invalid"):
        orbitquant.load(folder)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_mixing_widths_adds_no_launch_and_runs_alike_on_cuda(quantized, tiny, family):
    folders = [quantized(tiny(family), bits) for bits in (4, 4.5)]
    emulator = named_backend("emulator")
    flat, mixed = (orbitquant.load(folder, backend=emulator, speculation=False) for folder in folders)
    launches = [model.generate(IDS[:3], max_new_tokens=3, ignore_eos=True).launches_in_graph for model in (flat, mixed)]
    assert launches[0] == launches[1] > 0
    assert relative_error(mixed.logits(IDS[:4]), orbitquant.load(folders[1], backend=ORACLE).logits(IDS[:4])) < 0.03


def test_a_prompt_has_the_bits_of_its_decode_steps(tiny):
    model = orbitquant.load(tiny(), device="cpu", kv="int8")
    assert torch.equal(model.logits(IDS, prefill=len(IDS)), model.logits(IDS))


@pytest.mark.parametrize("flags", ["2.9", "8", "0", "nan", "3.5 --recipe w4a4", "4.5 --recipe w8"])
def test_other_widths_are_refused(refusal, tiny, tmp_path, flags):
    assert "--bits" in refusal("quantize", "--model", tiny(), "--output", tmp_path / "out", "--bits", *flags.split())
