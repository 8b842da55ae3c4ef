"""Whole models whose prompts are far longer than their indexer's budget."""

import json

import pytest
import torch

import orbitquant
from orbitquant import InputError
from orbitquant.runtime.engine.teacher_forcing import forced_logits
from orbitquant.runtime.families import describe
from orbitquant.runtime.store.sources import open_folder
from orbitquant.runtime.verify import cases
from tests.backends import relative_error
from tests.draft_heads import with_mtp
from tests.engine.tools import assert_no_page_leaks
from tests.tiny_models import edited_copy, random_ids, reference_logits
from tests.vision.prompts import image, prompt_of
from tests.vision.tiny_vision import seeing_folder

EXACT = dict(recipe="none", backend="torch", dtype="fp32", device="cpu")
ASK = dict(seed=1, max_new_tokens=7, ignore_eos=True, logprobs=2)


@pytest.mark.parametrize("budget", [8, 132])
def test_float32_logits_equal_transformers_over_several_pages(tiny, budget):
    folder, ids = tiny("qwen4_text", indexer_budget=budget), random_ids(262)
    model = orbitquant.load(folder, **EXACT)
    model.scheduler.decoder.chunk_size = 63
    assert max(map(relative_error, model.logits(ids, prefill=253), reference_logits(folder, ids))) < 1e-4
    assert relative_error(reference_logits(tiny("qwen4_text", indexer_budget=2048), ids), model.logits(ids)) > 0.05


@pytest.mark.parametrize("kv", ["int8", "bf16"])
def test_reuse_from_within_a_block_and_neighbours_change_no_bit(tiny, device, kv):
    model = orbitquant.load(tiny("qwen4_text"), calibration="none", device=device, kv=kv, threads=2)
    history = random_ids(121)
    prompts = []
    continued = []
    for turn in range(5):
        prompts.append(history)
        continued.append(model.generate(history, **ASK))
        history = history + continued[-1].token_ids + random_ids(2, turn)
    assert {result.cached_tokens % 4 for result in continued[1:]} == {0, 1, 2, 3}

    model.scheduler.clear_cache()
    together = model.generate_many([*reversed(prompts), random_ids(30, 9)], **ASK)
    assert [result.logprobs for result in together[:-1]] == [result.logprobs for result in reversed(continued)]
    assert_no_page_leaks(model)


@pytest.mark.parametrize("flags", ["--bits 3 --calibration none", "--calibration quick", "--recipe w4a4"])
def test_an_indexers_projection_keeps_8_bits_also_in_the_mtp_layer(tiny, tmp_path, cli, flags):
    source = with_mtp(tiny("qwen4_text", tokenizer=True), tmp_path / "model")
    assert cli("quantize", "--model", source, "--output", tmp_path / "out", *flags.split())[0] == 0
    folder = open_folder(tmp_path / "out")
    weights = [folder.checkpoint.weight(linear) for linear in folder.architecture.index_linears]
    assert [weight.data.dtype for weight in weights] == [torch.int8] * 2


def test_outliers_in_an_indexers_norms_change_no_bit(tiny, tmp_path):
    def with_norms(factor):
        def edit(tensors):
            for name, gain in (("q_layernorm", 1 / factor), ("k_layernorm", factor)):
                weight = tensors[f"model.layers.1.self_attn.indexer.{name}.weight"].zero_()
                weight[15::16] = gain - 1  # For one of RoPE's pairs. These norms add 1.

        folder = edited_copy(tiny("qwen4_text"), tmp_path / str(factor), tensors=edit)
        return orbitquant.load(folder, recipe="none", kv="int8", device="cpu").logits(random_ids(60))

    assert torch.equal(with_norms(128), with_norms(1))


def test_verify_makes_the_indexer_choose_and_watches_its_cache(tiny, monkeypatch):
    monkeypatch.setitem(cases.PROMPT_TOKENS, "long", 20)
    monkeypatch.setattr(cases, "STEPS", 6)
    scheduler = orbitquant.load(tiny("qwen4_text", indexer_budget=132), calibration="none", device="cpu").scheduler
    case = cases.run_case("long", scheduler, scheduler, random_ids(50), context=256)
    assert (case.prompt_tokens, case.cache_rows_lost) == (198, 0)

    read_cache = cases._cached_bytes

    def read_after_damage(scheduler, sequence, positions):
        if positions == slice(0, 22):
            [cache] = scheduler.decoder.cache.pools[0].caches.values()
            cache.index.scales[:, 2] *= 2
        return read_cache(scheduler, sequence, positions)

    monkeypatch.setattr(cases, "_cached_bytes", read_after_damage)
    assert cases.forced_continuation(scheduler, random_ids(20), random_ids(3)).rows_lost == 1


def test_a_chunk_may_end_within_a_block_of_an_image(tmp_path_factory, device):
    """The block's key is then turned by a position on three axes, which the next chunk does not have."""
    model = orbitquant.load(seeing_folder(tmp_path_factory, "qwen4"), calibration="none", device=device)
    ids, spans = prompt_of(model, "<s>See ", image(40, 24, seed=1), " and tell me.")
    whole = forced_logits(model.scheduler, ids, len(ids), spans)
    model.scheduler.decoder.chunk_size = 3
    assert torch.equal(forced_logits(model.scheduler, ids, spans[-1].end, spans), whole)


@pytest.mark.parametrize(
    "key, value",
    [
        ("indexer_compress_ratio", 8),
        ("indexer_n_heads", 17),
        ("indexer_head_dim", 40),
        ("indexer_head_dim", 1024),
        ("indexer_budget", 16384),
        ("indexer_budget", 10),
        ("indexer_kv_heads", 2),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tiny, key, value):
    settings = json.loads((tiny("qwen4_text") / "config.json").read_text())
    with pytest.raises(InputError, match=key):
        describe(settings | {key: value})
