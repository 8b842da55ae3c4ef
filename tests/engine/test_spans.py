"""Images in the engine: their tokens depend neither on chunks, reuse and drafts, nor on the tower's pace."""

import pytest
import torch

import orbitquant
from orbitquant.runtime.engine.prompt import Prompt
from orbitquant.runtime.engine.teacher_forcing import forced_logits
from tests.draft_heads import with_mtp
from tests.engine.tools import assert_no_page_leaks, drain, submit, tick
from tests.engine.towers import RandomTower, picture, seeing
from tests.tiny_models import random_ids

IDS = random_ids(700)
FAMILIES = {
    "gemma3_text": [picture(1, 20, 30), picture(2, 100, 560)],
    "gemma4_text, E2B": [picture(1, 20, 30), picture(2, 500, 40), picture(2, 541, 40, first_row=40)],
    "qwen3_5_text": [picture(1, 20, 30, grid=(5, 6)), picture(2, 400, 200, grid=(20, 10))],
}


def load(folder, **options):
    model = orbitquant.load(folder, calibration="none", kv="int8", **options)
    return model, RandomTower(model, parts=2)


def tokens_of(model, ids, spans, chunk_limit=None):
    job = seeing(model, ids, spans, logprobs=0)
    job.chunk_limit = chunk_limit
    model.scheduler.complete([job])
    return job.take_scores(), job.cached_tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_reuse_and_drafts_change_no_bit(tiny, tmp_path, free_rows, device, family):
    folder, spans = tiny(family, tokenizer=True), FAMILIES[family]
    if family == "qwen3_5_text":
        folder = with_mtp(folder, tmp_path / "model")
    plain, _ = load(folder, device=device, prompt_cache=False, speculation=False)
    other_question = [*IDS[:670], *random_ids(25, seed=1)]
    model, tower = load(folder, device=device)
    assert tokens_of(model, IDS, spans, chunk_limit=37) == tokens_of(plain, IDS, spans)

    tower.asked.clear()
    scores, cached_tokens = tokens_of(model, other_question, spans)
    assert scores == tokens_of(plain, other_question, spans)[0] and cached_tokens >= spans[-1].end and not tower.asked

    other_image = [picture(3, 20, 30, grid=spans[0].grid), *spans[1:]]
    other_scores, cached_tokens = tokens_of(model, other_question, other_image)
    assert other_scores != scores and cached_tokens <= 20
    assert_no_page_leaks(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_go_on_from_an_image_as_a_prompt_does(tiny, device, family):
    model, _ = load(tiny(family), device=device)
    ids, spans = IDS[:60], FAMILIES[family][:1]
    assert torch.equal(*(forced_logits(model.scheduler, ids, prefilled, spans) for prefilled in (1, 60)))


def test_an_images_rotary_positions_follow_its_grid():
    prompt = Prompt(range(12), [picture(1, 2, 6, grid=(2, 3))])
    times, rows, columns = prompt.rotary_positions(1, 10).T.tolist()
    assert times == [1, 2, 2, 2, 2, 2, 2, 5, 6]
    assert rows == [1, 2, 2, 2, 3, 3, 3, 5, 6]
    assert columns == [1, 2, 3, 4, 2, 3, 4, 5, 6]
    assert prompt.rotary_lag == 3 and prompt.rotary_positions(0, 2) is None


@pytest.mark.parametrize("family", FAMILIES)
def test_requests_that_wait_for_one_image_prefill_it_once(tiny, family):
    model, tower = load(tiny(family, tokenizer=True))
    tower.holds = True
    jobs = [seeing(model, IDS[:55], FAMILIES[family][:1]) for _ in range(3)]
    for job in jobs:
        model.scheduler.submit(job)
    tick(model, 10)
    tower.finish()
    drain(model)
    assert [job.cached_tokens >= 50 for job in jobs] == [False, True, True]
    assert jobs[0].tokens == jobs[1].tokens == jobs[2].tokens
    assert_no_page_leaks(model)


@pytest.mark.parametrize("prompt_cache", [True, False])
def test_text_takes_the_row_of_a_request_that_waits_for_the_tower(tiny, prompt_cache):
    model, tower = load(tiny(tokenizer=True), prompt_cache=prompt_cache)
    tower.holds = True
    jobs = [seeing(model, IDS[:40], [picture(seed, 5, 10)]) for seed in range(model.scheduler.rows)]
    for job in jobs:
        model.scheduler.submit(job)
    tick(model, 10)
    text = submit(model, "Hi", max_new_tokens=9, ignore_eos=True)
    tick(model, 20)
    assert text.ended

    tower.finish()
    drain(model)
    assert all(len(job.tokens) == 12 for job in jobs) and len(tower.asked) == len(jobs)


def test_others_go_on_while_the_tower_works_and_its_failure_ends_one_request(tiny):
    model, tower = load(tiny(tokenizer=True))
    tower.holds = True
    jobs = [seeing(model, IDS[:40], [picture(seed, 5, 10)]) for seed in (1, 2)]
    for job in jobs:
        model.scheduler.submit(job)
    neighbour = submit(model, "Hi", max_new_tokens=9, ignore_eos=True)
    tick(model, 20)
    assert neighbour.ended and not any(job.tokens for job in jobs)

    tower.asked[0][1].set_exception(MemoryError("no room for the tower"))
    tower.finish()
    drain(model)
    assert isinstance(jobs[0].error, MemoryError) and len(jobs[1].tokens) == 12
    assert_no_page_leaks(model)
