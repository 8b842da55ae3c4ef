"""Prompt reuse for models with recurrent layers, which can go on only from a snapshot."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import orbitquant
from tests.engine.tools import drain, submit, tick
from tests.tiny_models import random_ids

ASK = dict(seed=1, max_new_tokens=6, ignore_eos=True, logprobs=0)
KINDS = {
    "delta rule": ("qwen3_5_text", {}),
    "Mamba-2": ("granitemoehybrid", {}),
    "no attention": ("qwen3_5_text", dict(layer_types=["linear_attention"] * 2)),
}


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tiny):
    family, changes = KINDS[request.param]
    folder, options = tiny(family, tokenizer=True, **changes), dict(calibration="none", device="cpu", threads=1)
    return orbitquant.load(folder, **options), orbitquant.load(folder, prompt_cache=False, **options)


def reused(pair, ids, **settings):
    result, fresh = (model.generate(ids, **ASK | settings) for model in pair)
    assert result.logprobs == fresh.logprobs
    return result


def test_a_later_turn_goes_on_from_the_reply_or_else_from_near_the_prompts_end(pair):
    prompt = random_ids(200, 11)
    reply = reused(pair, prompt).token_ids
    assert reused(pair, [*prompt, *reply, 9]).cached_tokens == 205
    assert reused(pair, prompt).cached_tokens == reused(pair, [*prompt[:-3], 9, 9, 9, 9]).cached_tokens == 191


def test_a_common_opening_is_reused_from_its_third_request_on(pair):
    opening = random_ids(150, 12)
    assert [reused(pair, opening + [first] * 30).cached_tokens for first in (5, 6, 7)] == [0, 0, 150]


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(0, 40), st.sampled_from([1, 4])), max_size=4), st.booleans())
def test_no_mix_of_requests_changes_a_bit(pair, requests, stops_early):
    for length, own, depth in requests:
        pair[0].scheduler.step_queue.depth = depth
        ids = random_ids(length, 13) + [length] * own
        reply = reused(pair, ids, **dict(regex="[a-z]{2}") if stops_early else {}).token_ids
        reused(pair, [*ids, *reply, 8])


def test_a_prefill_that_is_given_up_between_layers_leaves_no_snapshot(pair, monkeypatch):
    monkeypatch.setattr("orbitquant.runtime.engine.decoder._SLICE_ROW_LAYERS", 1)
    job = submit(pair[0], ids := random_ids(100, 14), **ASK)
    tick(pair[0])
    job.cancelled = True
    drain(pair[0])
    assert reused(pair, ids).cached_tokens == 0


def test_a_reply_with_more_snapshots_than_fit_keeps_them_evenly_spread(tiny, device, monkeypatch):
    monkeypatch.setattr("orbitquant.runtime.engine.snapshots._INTERVALS_BEGIN", 30)
    monkeypatch.setattr("orbitquant.runtime.engine.snapshots._LEAST_INTERVAL", 3)
    folder = tiny("qwen3_5_text", tokenizer=True)
    model = orbitquant.load(folder, calibration="none", device=device, kv="int8", threads=1, speculation=False)
    snapshots = model.scheduler.decoder.cache.snapshots
    snapshots._most = 6
    prompt = random_ids(30, 15)
    reply = model.generate(prompt, **ASK | dict(max_new_tokens=32)).token_ids
    lengths = sorted(key.length for key in snapshots.saved)
    assert (lengths[0], lengths[-1]) == (21, 61)
    assert max(later - earlier for earlier, later in pairwise(lengths)) <= 15

    retold = prompt + reply[:24]
    from_a_snapshot = model.generate(retold, **ASK | dict(max_new_tokens=1))
    model.scheduler.clear_cache()
    assert from_a_snapshot.cached_tokens > len(prompt)
    assert from_a_snapshot.logprobs == model.generate(retold, **ASK | dict(max_new_tokens=1)).logprobs
