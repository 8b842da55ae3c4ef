"""Neither many choices, nor a slow grammar, nor a stream that nobody reads holds another request up."""

import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orbitquant
from orbitquant.runtime.engine import group as group_module
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.group import Group
from orbitquant.runtime.engine.teacher_forcing import PromptScoring
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.constraints.grammar import Matcher
from tests.engine.tools import assert_no_page_leaks, drain, limit_pages, submit, tick
from tests.tiny_models import random_ids

ON_CPU = dict(calibration="none", device="cpu", threads=1)
ASK = dict(seed=1, max_new_tokens=30, ignore_eos=True)
MAX_UNREAD = 5


@pytest.fixture(scope="module")
def shared_model(tiny):
    """It does not speculate, since these tests count steps."""
    return orbitquant.load(tiny(tokenizer=True), speculation=False, **ON_CPU)


@pytest.fixture
def model(shared_model, monkeypatch):
    monkeypatch.setattr(group_module, "MAX_UNREAD_EVENTS", MAX_UNREAD)
    shared_model.scheduler.rows = 8
    yield shared_model
    assert not shared_model.scheduler.busy
    assert_no_page_leaks(shared_model)


def submit_group(model, jobs):
    group = Group()
    for job in jobs:
        job.group = group
        model.scheduler.submit(job)
    return jobs


def choices(model, count, prompt="Hi", **settings):
    settings = Settings(**ASK | settings)
    checked = model.prompter.check(prompt, settings, model.max_length)
    return [Generation(reply.request) for reply in model.replies_to(checked, settings, count)]


def test_one_token_waits_for_none_of_64_choices(model):
    many = submit_group(model, choices(model, 64))
    model.scheduler.run_until(lambda: all(job.tokens for job in many[:8]))
    short = submit(model, "Ho", max_new_tokens=1)
    tick(model, 3)
    assert short.ended and not any(job.ended for job in many)
    drain(model)
    assert [job.tokens for job in many[:8]] == [
        model.generate("Hi", **ASK | dict(seed=seed)).token_ids for seed in range(1, 9)
    ]


def test_generate_many_gives_way_too(model, monkeypatch):
    ended, end = [], Generation.end
    short = Generation(model.begin_reply("Ho", Settings(max_new_tokens=1)).request)

    def submit_after_the_first_end(generation, error):
        if not ended:
            model.scheduler.submit(short)
        ended.append(generation)
        end(generation, error)

    monkeypatch.setattr(Generation, "end", submit_after_the_first_end)
    model.generate_many(["Hi"] * 30, **ASK)
    assert ended.index(short) <= 8


def test_two_groups_get_equal_shares_of_the_rows(model):
    first = submit_group(model, choices(model, 12))
    tick(model, 5)
    submit_group(model, choices(model, 12))
    tick(model)
    assert [job in first for job in model.scheduler.running] == [True] * 4 + [False] * 4
    drain(model)


def test_a_suspended_prefill_does_not_count_its_own_work_as_cached(model):
    model.scheduler.rows = 2
    model.scheduler.clear_cache()
    longer = Generation(model.begin_reply(random_ids(900, 21), Settings(max_new_tokens=1)).request)
    shorter = Generation(model.begin_reply(random_ids(700, 22), Settings(max_new_tokens=1)).request)
    submit_group(model, [longer, shorter])
    model.scheduler.run_until(lambda: shorter.sequences and shorter.sequences[0].length)
    submit(model, "Ho", max_new_tokens=1)
    tick(model)
    assert shorter not in model.scheduler.running
    drain(model)
    assert shorter.tokens
    assert shorter.cached_tokens == 0


def test_nobody_is_suspended_for_a_request_that_must_run_alone(model):
    many = submit_group(model, choices(model, 4))
    tick(model, 5)
    submit(model, "Ho", draw="torch", temperature=1, **ASK)
    tick(model)
    assert model.scheduler.running == many
    drain(model)


def test_with_one_row_a_group_takes_turns_with_single_requests(model):
    model.scheduler.rows = 1
    many = submit_group(model, choices(model, 3))
    tick(model)
    early = submit(model, "Ho", **ASK)
    model.scheduler.run_until(lambda: early.tokens)
    late = submit(model, "Ho", **ASK)
    for next_job in (many[1], late, many[2]):
        model.scheduler.run_until(lambda: not model.scheduler.running)
        tick(model)
        assert model.scheduler.running == [next_job]
    drain(model)


def test_many_short_prompts_do_not_starve_a_long_one(model):
    long = submit(model, random_ids(600, 7), max_new_tokens=1)
    shorts = submit_group(model, [PromptScoring([5, 6], 0, b"", lambda _: None) for _ in range(60)])
    model.scheduler.run_until(lambda: long.ended)
    assert 8 <= sum(job.ended for job in shorts) < 30
    drain(model)


_STYLES = [
    dict(temperature=1.5, repetition_penalty=1.5, frequency_penalty=0.5, presence_penalty=0.5),
    dict(negative_prompt=[5, 6], cfg_scale=2.0),
    dict(regex="(ab[c-z]){6}", ignore_eos=False),
    dict(draw="torch"),
]


@pytest.mark.parametrize(
    "family, prompt_cache", [("llama", False), ("phi3", True), ("gemma4_text", True), ("qwen3_5_text", True)]
)
def test_a_suspended_request_goes_on_with_the_same_tokens(tiny, family, prompt_cache):
    folder = tiny(family, tokenizer=True)
    model = orbitquant.load(folder, draft_model=folder, prompt_cache=prompt_cache, **ON_CPU)
    scheduler = model.scheduler
    prompt = random_ids(20)
    asks = [ASK | dict(max_new_tokens=20) | style for style in _STYLES]
    expected = [model.generate(prompt, **ask).token_ids for ask in asks]

    @settings(max_examples=3)
    @given(st.lists(st.integers(1, 5), min_size=4, max_size=4), st.sampled_from([1, 4]))
    def run(pauses, queue_depth):
        scheduler.step_queue.depth = queue_depth
        for ask, tokens in zip(asks, expected, strict=True):
            job = submit(model, prompt, **ask)
            for ticks in pauses:
                tick(model, ticks)
                if job in scheduler.running:
                    scheduler._try_in_a_turn(lambda: scheduler._suspend(job))  # noqa: B023 (it is called at once)
            drain(model)
            assert (job.error, job.tokens) == (None, tokens)
        assert_no_page_leaks(model)

    run()


def test_a_request_whose_bits_would_change_keeps_its_row(tiny):
    model = orbitquant.load(tiny(tokenizer=True), backend="torch", prompt_cache=False, **ON_CPU)
    model.scheduler.rows = 2
    many = submit_group(model, choices(model, 4, max_new_tokens=12))
    model.scheduler.run_until(lambda: many[0].tokens and many[1].tokens)
    short = submit(model, "Ho", max_new_tokens=1)
    model.scheduler.run_until(lambda: short.ended)
    assert many[0].ended and not many[3].ended


@pytest.mark.parametrize("blocked_mask", [0, 1, 4])
def test_a_slow_mask_delays_only_its_own_request(model, monkeypatch, blocked_mask):
    constrained = dict(regex="[a-z]{9}", seed=1)
    expected = model.generate("Hi", **constrained).token_ids
    entered, released, write_mask = threading.Event(), threading.Event(), Matcher.write_mask
    calls = []

    def blocking(matcher, words):
        calls.append(matcher)
        if len(calls) == blocked_mask + 1:
            entered.set()
            assert released.wait(60)
        write_mask(matcher, words)

    monkeypatch.setattr(Matcher, "write_mask", blocking)
    beside = submit(model, "Ho", **ASK | dict(max_new_tokens=1500))
    slow = submit(model, "Hi", **constrained)
    model.scheduler.run_until(entered.is_set)
    assert len(model.generate("Ha", regex="[0-9]{20}").text) == 20
    assert len(beside.tokens) >= 20 and len(slow.tokens) == blocked_mask
    beside.cancelled = True
    model.scheduler.run_until(lambda: beside.ended)
    tick(model, 2)  # Alone, and unable to move, it is still in no deadlock.
    released.set()
    drain(model)
    assert slow.events[-1].token_ids == expected


def unread_stream(model, **settings):
    """A stream of which one piece has been read, with its generation. Each of its tokens is an event."""
    stream = model.stream("Hi", logprobs=1, **ASK | settings)
    opening = next(stream)
    return stream, opening, model.scheduler.running[-1]


@pytest.mark.parametrize("need", ["nothing", "row", "pages", "all rows"])
def test_an_unread_stream_pauses_and_holds_nobody_up(model, monkeypatch, need):
    ask = dict(draw="torch") if need == "all rows" else {}
    expected = model.generate("Hi", logprobs=1, **ASK | ask)
    if need == "row":
        model.scheduler.rows = 1
    if need == "pages":
        limit_pages(model, monkeypatch, 2)
    stream, opening, generation = unread_stream(model, **ask)
    read = len(generation.tokens)
    assert len(model.generate(random_ids(120), **ASK).token_ids) == 30
    assert len(generation.tokens) == read + MAX_UNREAD
    assert (generation in model.scheduler.running) == (need == "nothing")
    assert opening + "".join(stream) == expected.text
    assert stream.result.logprobs == expected.logprobs


def test_a_paused_stream_can_be_closed(model):
    model.scheduler.rows = 1
    stream, _, generation = unread_stream(model)
    model.generate("Ho", **ASK)
    stream.close()
    assert generation.ended


def test_an_unread_stream_that_cannot_be_suspended_finishes_to_make_room(model):
    model.scheduler.rows = 1
    unread = Generation(choices(model, 1)[0].request, lambda _: unread.group.backlog.count_written())
    unread.can_recompute = lambda _: False
    model.scheduler.submit(unread)
    model.scheduler.run_until_idle(lambda: False)
    assert len(unread.tokens) == MAX_UNREAD
    model.generate("Ho", max_new_tokens=1)
    assert len(unread.tokens) == 30
