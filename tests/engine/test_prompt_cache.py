"""Prompt reuse and the pool of pages: on a CPU they change no bit."""

from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import orbitquant
from orbitquant.runtime.engine.decoder import Decoder
from tests.backends import relative_error
from tests.engine.tools import assert_no_page_leaks, drain, limit_pages, submit, tick
from tests.tiny_models import LONGROPE, random_ids

SHORT = dict(seed=1, max_new_tokens=10, ignore_eos=True)
MODELS = {
    "llama": ("llama", {}),
    "key bias": ("qwen2", {}),
    "narrow window": ("gemma4_text", {}),
    "wide window": ("gemma4_text", dict(sliding_window=150)),
    "sinks and experts": ("gpt_oss, MXFP4", {}),
    "longrope": (
        "phi3",
        dict(original_max_position_embeddings=200, rope_parameters=LONGROPE),
    ),
}


@pytest.fixture(scope="module")
def load(tiny):
    def call(name="llama", **options):
        family, changes = MODELS[name]
        return orbitquant.load(tiny(family, **changes), **dict(calibration="none", device="cpu", threads=1) | options)

    return call


@pytest.fixture
def first_logits(monkeypatch):
    """Gives the logits from which a model draws its first token after a prompt, and the number of cached tokens."""
    seen, draw = [], Decoder.draw_after_prefill

    def spy(decoder, request, sampler, hidden, write_masks):
        seen.append(decoder.logits(hidden)[0].cpu())
        draw(decoder, request, sampler, hidden, write_masks)

    def call(model, ids):
        cached = model.generate(ids, max_new_tokens=1).cached_tokens
        return seen[-1], cached

    monkeypatch.setattr(Decoder, "draw_after_prefill", spy)
    return call


@pytest.mark.parametrize("kv", ["int8", "bf16"])
@pytest.mark.parametrize(
    "name, recipe",
    [*((name, "w4a8") for name in MODELS if name != "longrope"), *(("llama", r) for r in ("w4a4", "w8", "none"))],
)
def test_a_position_has_the_same_bits_however_it_got_there(load, first_logits, name, recipe, kv):
    model, ids = load(name, kv=kv, recipe=recipe), random_ids(600)
    expected = model.logits(ids)
    for chunk, prefilled in ((512, 600), (7, 300), (129, 599)):
        model.scheduler.decoder.chunk_size = chunk
        assert torch.equal(model.logits(ids, prefill=prefilled), expected), chunk
    model.scheduler.clear_cache()
    for length, cached in (
        (100, 0),
        (128, 100),
        (129, 128),
        (130, 129),
        (400, 130),
        (257, 256),
        (600, 400),
        (600, 599),
    ):
        logits, reused = first_logits(model, ids[:length])
        assert reused == cached and torch.equal(logits, expected[length - 1]), length


@pytest.mark.parametrize("name", ["llama", "wide window", "key bias"])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_elsewhere_a_reused_prefix_moves_only_last_bits(load, first_logits, device, float32_sdpa, name, backend):
    model, ids = load(name, device=device, backend=backend, recipe="none"), random_ids(400)
    fresh, _ = first_logits(model, ids)
    model.scheduler.clear_cache()
    first_logits(model, ids[:300])
    logits, cached = first_logits(model, ids)
    assert cached == 300 and relative_error(logits, fresh) < 0.02


def test_a_reply_is_reused_by_the_next_turn_of_each_conversation(load):
    model, plain = load(), load(prompt_cache=False)
    histories = [random_ids(300, seed) for seed in (0, 1)]
    for turn in range(3):
        for history in histories:
            known = len(history) - 1 if turn else 0
            history += random_ids(20, turn)
            result, expected = (each.generate(history, **SHORT) for each in (model, plain))
            assert (result.token_ids, result.cached_tokens, expected.cached_tokens) == (expected.token_ids, known, 0)
            history += result.token_ids
    assert len(model.scheduler.decoder.cache.pools[0].idle) == 2 * 4


def test_requests_with_one_opening_share_its_pages(load):
    model, opening = load(), random_ids(700)
    jobs = [submit(model, [*opening, 3 + i, 5], **SHORT | dict(max_new_tokens=50)) for i in range(8)]
    model.scheduler.run_until(lambda: all(job.tokens for job in jobs))
    assert sorted(job.cached_tokens for job in jobs) == [0] + [700] * 7
    assert len(model.scheduler.decoder.cache.pools[0].holders) <= 5 + 8


def test_the_least_recently_used_prompt_goes_first_and_from_its_end(load, monkeypatch):
    model, (old, recent, new) = load(), (random_ids(300, seed) for seed in range(3))
    limit_pages(model, monkeypatch, 12)  # Up to six may be idle.
    for prompt in (old, recent, new, new[:100]):
        model.generate(prompt, **SHORT)
    assert [model.generate(prompt, **SHORT).cached_tokens for prompt in (new, recent)] == [299, 299]
    assert model.generate(old, **SHORT).cached_tokens in (0, 128)


def test_many_different_prompts_do_not_fill_the_memory(load):
    model = load()
    model.generate_many([random_ids(5, seed) for seed in range(300)], max_new_tokens=1)
    assert model.scheduler.decoder.cache.pools[0].touched <= 128 + 9


def test_a_sliding_layer_gives_back_what_has_left_its_window(load):
    model = load("wide window", speculation=False)
    job = submit(model, random_ids(1500), **SHORT | dict(max_new_tokens=200))
    model.scheduler.run_until(lambda: len(job.tokens) == 199)
    assert {pool.window: len(pool.holders) for pool in model.scheduler.decoder.cache.pools} == {0: 14, 150: 3}


def test_longrope_never_reuses_keys_that_the_other_table_turned(load):
    model, plain, ids = load("longrope"), load("longrope", prompt_cache=False), random_ids(260)
    for length, cached in ((150, 0), (260, 0), (195, 150), (230, 229)):
        result = model.generate(ids[:length], **SHORT)
        assert (result.token_ids, result.cached_tokens) == (plain.generate(ids[:length], **SHORT).token_ids, cached)


_requests = st.fixed_dictionaries(
    dict(
        opening=st.tuples(st.integers(0, 1), st.sampled_from([0, 5, 127, 128, 190, 256, 300])),
        ending=st.tuples(st.integers(2, 4), st.sampled_from([1, 3, 70])),
        new_tokens=st.sampled_from([1, 2, 20, 140]),
        guided=st.booleans(),
        ticks_before=st.sampled_from([0, 0, 1, 5, 40]),
        cancel_after=st.sampled_from([None, None, None, 0, 1, 3]),
    )
)
# Two requests that share no page and do not fit together, so that one has to wait whatever else is drawn.
_CROWD = [
    dict(opening=(seed, 300), ending=(2, 70), new_tokens=140, guided=True, ticks_before=0, cancel_after=None)
    for seed in range(2)
]


@pytest.mark.parametrize("name", ["llama", "wide window", "longrope"])
@pytest.mark.parametrize("kv, profile", [("int8", "fast"), ("bf16", "memory")])
def test_any_traffic_gives_each_request_its_solo_reply(load, monkeypatch, name, kv, profile):
    model, plain = load(name, kv=kv, profile=profile), load(name, kv=kv, prompt_cache=False)
    solo = cache(lambda prompt, **keywords: plain.generate(prompt, **keywords).token_ids)
    waits = []

    @settings(max_examples=12)
    @example(_CROWD, 7, 1)
    @given(st.lists(_requests, min_size=4, max_size=14), st.sampled_from([7, 9, 40]), st.sampled_from([1, 4]))
    def run(requests, pages, queue_depth):
        model.scheduler.step_queue.depth, model.scheduler.decoder.chunk_size = queue_depth, 200
        submitted = []
        with monkeypatch.context() as patch:
            limit_pages(model, patch, pages)  # The largest request takes 7.
            for number, request in enumerate(requests):
                tick(model, request["ticks_before"])
                prompt = tuple(
                    id for seed, n in (request["opening"], request["ending"]) for id in random_ids(300, seed)[:n]
                )
                keywords = dict(seed=number, max_new_tokens=request["new_tokens"], temperature=1.5, ignore_eos=True)
                keywords |= dict(negative_prompt=prompt[:140], cfg_scale=1.5) if request["guided"] else {}
                submitted.append((submit(model, prompt, **keywords), prompt, keywords))
                for age, (job, *_) in enumerate(reversed(submitted)):
                    job.cancelled |= requests[number - age]["cancel_after"] == age
            while model.scheduler.busy:
                tick(model)
                waits.extend(job for job in model.scheduler.running if job.slice_lacks_pages)
        for job, prompt, keywords in submitted:
            expected = solo(prompt, **keywords)
            assert job.ended and not job.error
            assert job.tokens == (expected[: len(job.tokens)] if job.cancelled else expected)
        assert_no_page_leaks(model)

    run()
    assert waits


def test_what_a_cancelled_request_queued_ahead_is_not_reused(load):
    model, prompt = load(speculation=False), random_ids(120)
    model.scheduler.step_queue.depth = 4
    job = submit(model, prompt, **SHORT | dict(max_new_tokens=50))
    model.scheduler.run_until(lambda: len(job.tokens) == 7)
    job.cancelled = True
    drain(model)
    assert model.generate([*prompt, *job.tokens, 3, 4], **SHORT).cached_tokens == 126
