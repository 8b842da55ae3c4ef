"""A request finds in the cache only what was computed from the same Prompt: its partition and spans included."""

from dataclasses import replace

import pytest

import orbitquant
from orbitquant.runtime.engine.draft_model import DraftModel, ModelDrafter
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.engine.step_times import StepTimes
from orbitquant.runtime.engine.teacher_forcing import PromptScoring
from orbitquant.runtime.support.options import Sampling
from tests.engine.tools import drain
from tests.engine.towers import RandomTower, picture
from tests.tiny_models import random_ids

ON_CPU = dict(calibration="none", device="cpu", threads=1)


@pytest.fixture(scope="module")
def model(tiny):
    return orbitquant.load(tiny(), **ON_CPU)


def request_in(partition, prompt):
    return Request(prompt, Sampling(temperature=0), max_tokens=3, allowed=range(100), partition=partition)


def run(model, request):
    generation = Generation(request)
    model.scheduler.complete([generation])
    return generation


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_text"])
def test_pages_and_snapshots_are_reused_only_within_a_partition(tiny, family):
    model = orbitquant.load(tiny(family), **ON_CPU)
    for prompt in (random_ids(40, 1), random_ids(300, 2)):
        first = run(model, request_in(b"ann", prompt))
        for stranger in (b"bob", b"", b"ann\0"):
            other = run(model, request_in(stranger, prompt))
            assert (other.cached_tokens, other.tokens) == (0, first.tokens)
        again = run(model, request_in(b"\0ann", prompt))
        assert run(model, request_in(b"\0ann", prompt)).cached_tokens > len(prompt) - 10
        assert again.tokens == first.tokens


def test_a_snapshot_is_not_reused_where_only_the_pages_are_the_partitions_own(tiny):
    model = orbitquant.load(tiny("qwen3_5_text"), **ON_CPU)
    prompt = random_ids(100)
    run(model, request_in(b"ann", prompt[:50]))
    run(model, request_in(b"bob", prompt))
    assert run(model, request_in(b"bob", prompt[:60])).cached_tokens == 0


def test_a_negative_prompt_stays_in_its_partition(model):
    secret = random_ids(50, 3)
    run(model, replace(request_in(b"ann", [5]), negative_prompt=secret, cfg_scale=2.0))
    assert run(model, request_in(b"", secret)).cached_tokens == 0
    assert run(model, request_in(b"ann", secret)).cached_tokens == 49


def test_a_scored_prompt_stays_in_its_partition(model):
    secret = random_ids(50, 4)
    model.scheduler.complete([PromptScoring(secret, 0, b"ann", on_end=lambda _: None)])
    assert run(model, request_in(b"", secret)).cached_tokens == 0
    assert run(model, request_in(b"ann", secret)).cached_tokens == 49


def test_a_drafts_cache_has_the_same_partitions(model):
    decoder = model.scheduler.decoder
    draft_model = DraftModel(decoder, decoder.samplers, StepTimes())

    def needs_computing(partition):
        drafter = ModelDrafter(draft_model, Generation(request_in(partition, random_ids(50, 5))))
        slices = list(drafter.catch_up())
        drafter.close()
        return bool(slices)

    assert [needs_computing(partition) for partition in (b"ann", b"", b"bob", b"ann")] == [True, True, True, False]


PICTURE = picture(1, start=140, length=4)


def request_with(*spans):
    return replace(request_in(b"", random_ids(400, 6)), spans=spans)


@pytest.mark.parametrize(
    "other_spans",
    [
        [replace(PICTURE, digest=b"a dog")],
        [replace(PICTURE, first_row=4)],
        [replace(PICTURE, length=5)],
        [],
    ],
)
def test_prompts_that_differ_only_in_a_span_share_nothing_from_there_on(tiny, other_spans):
    model = orbitquant.load(tiny(), **ON_CPU)
    RandomTower(model)
    run(model, request_with(PICTURE))
    assert run(model, request_with(*other_spans)).cached_tokens == PICTURE.start
    assert run(model, request_with(PICTURE)).cached_tokens == 399


def test_a_snapshot_is_not_reused_where_only_the_pages_have_the_same_span(tiny):
    model = orbitquant.load(tiny("qwen3_5_text"), **ON_CPU)
    RandomTower(model)
    other = request_with(replace(PICTURE, digest=b"a dog"))
    run(model, replace(request_with(PICTURE), prompt=other.prompt[:200]))
    run(model, other)
    assert run(model, replace(other, prompt=other.prompt[:210])).cached_tokens <= PICTURE.start
    assert run(model, other).cached_tokens > 390


def test_a_suspended_request_keeps_its_spans(model):
    RandomTower(model)
    scheduler = model.scheduler
    scheduler.clear_cache()
    generation = Generation(request_with(PICTURE))
    scheduler.submit(generation)
    scheduler.run_until(lambda: generation.tokens)
    scheduler._try_in_a_turn(lambda: scheduler._suspend(generation))
    drain(model)
    assert run(model, request_with()).cached_tokens == PICTURE.start
