"""Draft tokens change the number of steps, and nothing else."""

import json
import random
from functools import cache, partial

import pytest
import torch
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

import orbitquant
from orbitquant import InputError, NumericalError
from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.engine.drafter import HostDrafter
from orbitquant.runtime.engine.lookup import Lookup
from orbitquant.runtime.engine.speculation import Speculator
from orbitquant.runtime.engine.step_times import StepTimes
from tests.backends import named_backend
from tests.engine.tools import assert_no_page_leaks, drain, limit_pages, submit
from tests.tiny_models import edited_copy, random_ids

LONG = dict(seed=1, max_new_tokens=60, ignore_eos=True)
SETTINGS = st.fixed_dictionaries(
    dict(seed=st.integers(0, 99), temperature=st.sampled_from([0, 0.7, 2]), max_new_tokens=st.integers(1, 45)),
    optional=dict(
        top_k=st.sampled_from([0, 3]),
        repetition_penalty=st.just(1.7),
        presence_penalty=st.just(-1.0),
        frequency_penalty=st.just(0.8),
        logit_bias=st.just({2: 4.0}),  # The end id.
        stop=st.just(["e", "a1", "7"]),
        logprobs=st.just(2),
        cfg_scale=st.just(2.0),
        regex=st.sampled_from([r"(\[[a-c]{2}\] or else )+", r"\d+é?"]),
    ),
).map(lambda given: given | (dict(negative_prompt=random_ids(27, 5)) if "cfg_scale" in given else {}))
# The lengths end just before LongRoPE's switch in the tiny Phi-3, and before a page's edge.
REQUESTS = st.lists(st.tuples(st.sampled_from([3, 22, 118, 250]), SETTINGS), min_size=1, max_size=3)


@pytest.fixture(scope="module")
def load(tiny):
    def call(family="llama", **options):
        return orbitquant.load(tiny(family, tokenizer=True), **dict(calibration="none", threads=1) | options)

    return call


@pytest.fixture(scope="module")
def loaded_once(load):
    return cache(load)


class Planted(HostDrafter):
    """Drafts whatever `next_draft` returns, with one chance for all its tokens."""

    def __init__(self, next_draft, chance):
        self._next_draft = next_draft
        self._chance = chance

    def chances(self):
        self._tokens = self._next_draft()
        return [self._chance] * len(self._tokens)

    def draft(self, count, lookahead):
        return self._tokens[:count]


def plant_drafts(monkeypatch, truth, share_right, seed=0):
    """`truth` gives the tokens that a generation is going to draw."""
    chance = random.Random(seed)

    def next_draft(generation):
        coming = [*truth(generation)[len(generation.tokens) :], *[5] * 7][: chance.randrange(8)]
        return [token if chance.random() < share_right else chance.randrange(259) for token in coming]

    monkeypatch.setattr(
        Speculator, "_make_drafters", lambda _, generation: [Planted(partial(next_draft, generation), 1)]
    )


def outcome(result):
    return result.token_ids, result.text, result.finish_reason, result.logprobs


@pytest.mark.parametrize(
    "family, options, depth",
    [
        ("llama", dict(kv="int8", full_head=False), 1),
        ("llama", dict(recipe="none", profile="memory"), 4),
        ("gemma4_text", dict(kv="int8"), 4),
        ("phi3", {}, 1),
        ("phi3", {}, 4),
        ("qwen3_5_moe_text", dict(kv="int8"), 4),
        ("granitemoehybrid", {}, 1),
        ("qwen4_moe_text", {}, 4),
        ("lfm3", {}, 1),
        ("gpt_oss, MXFP4", {}, 1),
    ],
)
@examples(max_examples=25)
@given(requests=REQUESTS, share_right=st.sampled_from([0, 0.7, 1]), seed=st.integers(0, 9))
def test_planted_drafts_change_nothing(
    loaded_once, free_rows, device, family, options, depth, requests, share_right, seed
):
    options = options | dict(device=device, prompt_cache=device == "cpu")
    model, plain = loaded_once(family, **options), loaded_once(family, **options, speculation=False)
    model.scheduler.step_queue.depth = depth
    prompts = [random_ids(length, seed) for length, _ in requests]
    expected = [plain.generate(prompt, **settings) for prompt, (_, settings) in zip(prompts, requests, strict=True)]
    with pytest.MonkeyPatch.context() as patch:
        jobs = [submit(model, prompt, **settings) for prompt, (_, settings) in zip(prompts, requests, strict=True)]
        plant_drafts(patch, lambda job: expected[jobs.index(job)].token_ids, share_right, seed)
        drain(model)
    assert [outcome(job.events[-1]) for job in jobs] == list(map(outcome, expected))
    assert_no_page_leaks(model)

    # A later turn reads what the steps left in the cache, and finds no trace of the rejected draft tokens.
    later = [*prompts[0], *expected[0].token_ids, 5, 5], dict(seed=0, max_new_tokens=2, logprobs=1)
    assert outcome(model.generate(later[0], **later[1])) == outcome(plain.generate(later[0], **later[1]))


def test_drafts_borrow_no_state_of_a_sequence_that_sits_a_step_out(loaded_once, monkeypatch):
    model, plain = loaded_once("lfm3", device="cpu"), loaded_once("lfm3", device="cpu", speculation=False)
    settings = dict(seed=1, max_new_tokens=30, ignore_eos=True, logprobs=0)
    prompts = [random_ids(20, seed) for seed in range(5)]
    expected = [plain.generate(prompt, **settings) for prompt in prompts]
    jobs = [submit(model, prompt, **settings) for prompt in prompts]
    plant_drafts(monkeypatch, lambda job: expected[jobs.index(job)].token_ids, share_right=1)
    model.scheduler.run_until(lambda: all(job.tokens for job in jobs))

    with monkeypatch.context() as patch:
        patch.setattr(model.scheduler, "_is_ready", lambda job: job is jobs[-1])
        model.scheduler.run_until(lambda: jobs[-1].ended)
    drain(model)
    assert jobs[-1].drafts_held
    assert [outcome(job.events[-1]) for job in jobs] == list(map(outcome, expected))


@pytest.mark.parametrize("name", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("guidance", [{}, dict(negative_prompt=[7], cfg_scale=1.5)])
def test_right_drafts_save_steps_and_leave_the_generator_as_it_would_be(load, free_rows, monkeypatch, name, guidance):
    options = dict(backend=named_backend(name)) if name == "emulator" else dict(device=name)
    generators = [torch.Generator().manual_seed(1) for _ in range(2)]
    ask, prompt = dict(max_new_tokens=20, ignore_eos=True, logprobs=0, **guidance), random_ids(120)
    expected = load(kv="int8", speculation=False, **options).generate(prompt, generator=generators[0], **ask)
    model = load(kv="int8", **options)
    plant_drafts(monkeypatch, lambda _: expected.token_ids, 1)
    result = model.generate(prompt, generator=generators[1], **ask)
    assert outcome(result) == outcome(expected) and result.steps < 12 < expected.steps
    assert torch.equal(*(generator.get_state() for generator in generators))


@pytest.mark.parametrize("options, settings", [(dict(backend="torch"), {}), ({}, dict(draw="torch"))])
def test_what_cannot_be_exact_does_not_speculate(load, free_rows, monkeypatch, options, settings):
    model = load(device="cpu", **options)
    settings = settings | LONG | dict(max_new_tokens=12)
    expected = model.generate("Hi", **settings)
    plant_drafts(monkeypatch, lambda _: expected.token_ids, 1)
    assert model.generate("Hi", **settings).steps == 11


def test_nan_behind_a_wrong_draft_token_is_no_failure_and_behind_a_right_one_it_is(
    tiny, tmp_path, free_rows, monkeypatch
):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][200] = torch.nan

    model = orbitquant.load(edited_copy(tiny(tokenizer=True), tmp_path / "nan", tensors=spoil), recipe="none")
    plant_drafts(monkeypatch, lambda _: [200] * 99, 1)
    assert len(model.generate("Hi", logit_bias={200: -100}, **LONG).token_ids) == 60
    with pytest.raises(NumericalError, match="new token 2 "):
        model.generate("Hi", logit_bias={200: 100}, **LONG)


def test_drafts_take_only_free_rows_and_never_wait_for_pages(load, free_rows, monkeypatch):
    model, rows, step = load(device="cpu"), [], Decoder.step
    plant_drafts(monkeypatch, lambda _: [], 1)
    monkeypatch.setattr(Decoder, "step", lambda *given: rows.append(given[1].rows) or step(*given))
    model.generate_many(list("abcdefg"), **LONG)
    assert max(rows) == 8
    limit_pages(model, monkeypatch, 1)
    # The reply ends on the only page, though its token limit would let drafts go beyond it.
    assert len(model.generate(random_ids(100), regex="[a-z]{28}", seed=1).text) == 28


def test_a_repeating_text_and_forced_tokens_are_drafted(load, free_rows):
    model = load()
    assert model.generate("a" * 12, logit_bias={model.tokenize("a")[1]: 100}, **LONG).steps < 12
    assert model.generate("Hi", regex="[ab]cdefghijklmnopq[rs]", seed=1).steps <= 4


def test_steps_are_queued_ahead_while_nothing_is_drafted(load, monkeypatch):
    model, queued = load(), []
    monkeypatch.setattr(Speculator, "_make_drafters", lambda *_: [])
    model.scheduler.step_queue.depth = 4
    job = submit(model, "Hi", **LONG)
    model.scheduler.run_until(lambda: queued.append(job.drawn_or_in_flight - job.drawn) or job.ended)
    assert queued.count(3) > 50


@pytest.mark.parametrize("row_cost, rows", [(0, 8), (0.25, 4), (1, 1)])
def test_the_speculator_weighs_step_times_against_chances(load, monkeypatch, row_cost, rows):
    model, taken, step = load(), [], Decoder.step
    monkeypatch.setattr(StepTimes, "is_empty", False)
    monkeypatch.setattr(StepTimes, "seconds", lambda _, count: 1 + row_cost * (count - 1))
    monkeypatch.setattr(Speculator, "_make_drafters", lambda *_: [Planted(lambda: [5] * 7, 0.75)])
    monkeypatch.setattr(Decoder, "step", lambda *given: taken.append(given[1].rows) or step(*given))
    model.generate("Hi", **LONG)
    assert taken[0] == rows


def test_step_times_follow_a_drift_in_all_numbers_of_rows():
    times = StepTimes()
    for rows, seconds in [(1, 10), (4, 15)] * 3 + [(1, 20)] * 30:
        times.record(rows, seconds)
    assert (times.seconds(1), times.seconds(4)) == pytest.approx((20, 30), rel=0.01) and times.seconds(5) > 30


def test_the_lookup_prefers_the_longest_match_and_learns_its_chances():
    def draft_after(tokens, count):
        lookup = Lookup(tokens)
        return lookup.draft(min(count, len(lookup.chances())), None)

    assert draft_after([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], 2) == [4, 9]
    assert draft_after([7, 8, 7], 5) == [8, 7, 8, 7, 8]
    assert Lookup([1, 2]).chances() == []
    tokens = [0, 1, 0]
    lookup = Lookup(tokens)
    first = lookup.chances()
    for fresh in range(2, 30):
        tokens += [fresh, 0]
        last = lookup.chances()
    assert last[0] < first[0] / 4


@pytest.mark.parametrize("family", ["llama", "gemma4_text, E2B", "phi3", "qwen3_5_text"])
@pytest.mark.parametrize(
    "settings", [dict(temperature=1.5), dict(repetition_penalty=1.5, frequency_penalty=1), dict(regex="[a-z]{60}")]
)
def test_a_model_as_its_own_draft_is_always_right_since_they_share_the_noise(tiny, load, free_rows, family, settings):
    model, prompt = load(family, device="cpu", draft_model=tiny(family, tokenizer=True)), random_ids(100)
    result, expected = (each.generate(prompt, **LONG, **settings) for each in (model, load(family, device="cpu")))
    assert outcome(result) == outcome(expected) and result.steps <= 9


@given(REQUESTS)
def test_any_draft_changes_nothing(tiny, loaded_once, free_rows, device, requests):
    options = dict(device=device, prompt_cache=device == "cpu")
    draft = tiny("qwen3", tokenizer=True, vocab_size=272, max_position_embeddings=140)
    model, plain = loaded_once(draft_model=draft, **options), loaded_once(speculation=False, **options)
    jobs = [submit(model, random_ids(length), **settings) for length, settings in requests]
    drain(model)
    for job, (length, settings) in zip(jobs, requests, strict=True):
        assert outcome(job.events[-1]) == outcome(plain.generate(random_ids(length), **settings))
    assert not any(pool.holders for pool in model.scheduler.step_queue.decoders[1].cache.pools)


def test_a_draft_with_another_vocabulary_is_refused(tiny, load, tmp_path):
    swapped = edited_copy(tiny(tokenizer=True), tmp_path / "swapped")
    described = json.loads((swapped / "tokenizer.json").read_text())
    described["model"]["vocab"] |= {"a": described["model"]["vocab"]["b"], "b": described["model"]["vocab"]["a"]}
    (swapped / "tokenizer.json").write_text(json.dumps(described))
    for draft, cause in (
        (swapped, "first at the id 67"),
        (tiny(), "only one"),
        (tiny(tokenizer=True, vocab_size=256), "256 ids"),
    ):
        with pytest.raises(InputError, match=cause):
            load(draft_model=draft)


def test_the_flags_and_the_speed_line(cli, tiny, free_rows):
    folder = tiny(tokenizer=True)
    command = "generate", "--model", folder, "--draft-model", folder, "--prompt", "Hi", "--seed", 1, "--ignore-eos"
    drafted, plain = (cli(*command, "--max-new-tokens", 17, *more) for more in ([], ["--no-speculation"]))
    assert drafted[1] == plain[1] and " in 16 steps" in plain[2] and " in 16 steps" not in drafted[2]
