"""`quantize --bits`, and the models that mix widths."""

import pytest
import torch

import orbitquant
from orbitquant.runtime.quantize.widths import choose_widths
from orbitquant.runtime.store.sources import open_folder
from orbitquant.runtime.support.options import DEFAULT_BITS
from tests.backends import ORACLE, named_backend, relative_error
from tests.tiny_models import edited_copy, random_ids, reference_logits

IDS = random_ids(24)


@pytest.fixture
def quantized(cli, tmp_path):
    def make(source, bits, calibration="quick"):
        output = tmp_path / f"{calibration}-{bits}"
        assert (
            cli("quantize", "--model", source, "--output", output, "--calibration", calibration, "--bits", bits)[0] == 0
        )
        return output

    return make


def widths(path):
    folder = open_folder(path)
    linears = [linear for layer in folder.architecture.layers for each in layer.projections for linear in each.linears]
    return {linear: folder.checkpoint.weight(linear).codebook.bits for linear in linears}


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
