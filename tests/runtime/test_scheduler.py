import pytest
import torch

import orbitquant
from orbitquant import InputError, NumericalError
from orbitquant.runtime.engine import forward
from orbitquant.runtime.engine.decoder import FIRST_CAPACITY, Decoder
from orbitquant.runtime.serve.scheduler import Scheduler, Ticket
from orbitquant.runtime.text.prompts import Settings
from tests.tiny_models import edited_copy, random_ids

LONG = dict(seed=1, max_new_tokens=30, ignore_eos=True)
VARIED = [
    dict(temperature=0),
    dict(temperature=1.5, top_k=0, top_p=1.0),
    dict(top_k=5, repetition_penalty=1.8),
    dict(negative_prompt=[5, 6], cfg_scale=2.0),
    dict(min_p=0.2, ignore_eos=True),
    dict(stop=["e", "a", "1"]),
]


@pytest.fixture(scope="module")
def model(tiny):
    return orbitquant.load(tiny(tokenizer=True), calibration="none", max_length=256, threads=1)


def submit(scheduler, prompt, **settings):
    """The list that the request's events go to."""
    events = []
    scheduler.submit(Ticket(scheduler.prepare(prompt, Settings(**settings)), events.append))
    return events


def drain(scheduler):
    while scheduler.busy:
        scheduler.step()


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {}),
        ("llama", dict(kv="int8", profile="memory")),
        ("llama", dict(full_head=False)),
        ("phi3", {}),  # Its requests pass LongRoPE's length at different steps.
        ("gemma4_text", {}),
    ],
)
@pytest.mark.parametrize("queue_depth", [1, 4])
def test_each_request_gets_what_it_would_alone(tiny, device, family, options, queue_depth):
    model = orbitquant.load(tiny(family, tokenizer=True), calibration="none", device=device, threads=1, **options)
    object.__setattr__(model.placed.decoding, "queue_depth", queue_depth)
    requests = [
        (random_ids(250 if i == 9 else 3 + 2 * i, i), dict(seed=i, max_new_tokens=1 + 7 * i % 40, **VARIED[i % 6]))
        for i in range(18)
    ]
    scheduler, heard, most_rows = Scheduler(model), [], 0
    for index, (prompt, settings) in enumerate(requests):
        heard.append(submit(scheduler, prompt, **settings))
        if index % 2:
            scheduler.step()
            most_rows = max([most_rows, *(sequence.rows.stop for sequence in scheduler.running.values())])
    drain(scheduler)
    assert most_rows == 8
    for (prompt, settings), (*pieces, result) in zip(requests, heard, strict=True):
        alone = model.generate(prompt, **settings)
        assert (result.token_ids, result.finish_reason) == (alone.token_ids, alone.finish_reason)
        assert "".join(pieces) == result.text == alone.text


def test_a_callers_generator_decides_the_tokens(model):
    scheduler, settings = Scheduler(model), dict(max_new_tokens=20)
    events = submit(scheduler, "Hi", generator=torch.Generator().manual_seed(3), **settings)
    drain(scheduler)
    assert events[-1].token_ids == model.generate("Hi", seed=3, **settings).token_ids


def test_a_cancelled_request_gives_its_row_to_the_next(model):
    scheduler = Scheduler(model, rows=1)
    running, waiting, last = (submit(scheduler, prompt, repetition_penalty=2.0, **LONG) for prompt in "abc")
    scheduler.step()
    for ticket in (*scheduler.running, scheduler.waiting[0]):
        ticket.cancelled = True
    drain(scheduler)
    assert all(isinstance(event, str) for event in running) and not waiting
    assert last[-1].token_ids == model.generate("c", repetition_penalty=2.0, **LONG).token_ids


def test_nobody_overtakes_a_request_that_needs_two_rows(model):
    scheduler = Scheduler(model, rows=2)
    for guidance in ({}, dict(negative_prompt="x", cfg_scale=2), {}):
        submit(scheduler, "a", **LONG, **guidance)
    scheduler.step()
    assert (len(scheduler.running), len(scheduler.waiting)) == (1, 2)


@pytest.mark.parametrize("settings", [dict(draw="torch"), dict(negative_prompt="x", cfg_scale=2)])
def test_what_a_scheduler_cannot_run_is_refused(model, settings):
    with pytest.raises(InputError, match=r"--draw|--rows"):
        Scheduler(model, rows=1).prepare("Hi", Settings(**settings))


def test_nan_in_one_row_stays_there(tiny, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][300] = torch.nan

    model = orbitquant.load(edited_copy(tiny(tokenizer=True), tmp_path / "nan", tensors=spoil), recipe="none")
    scheduler = Scheduler(model, rows=2)
    spoiled, beside, after = (submit(scheduler, prompt, **LONG) for prompt in ([7, 300, 8], "Hi", "Hi"))
    drain(scheduler)
    assert [type(event) for event in spoiled] == [NumericalError]
    assert beside[-1].token_ids == after[-1].token_ids == model.generate("Hi", **LONG).token_ids


def test_without_memory_to_grow_only_the_long_requests_fail(tiny, monkeypatch):
    model = orbitquant.load(tiny(tokenizer=True), calibration="none", profile="memory", device="cpu")
    expected, scheduler = model.generate("Hi", **LONG).token_ids, Scheduler(model)
    short, growing, too_long = (submit(scheduler, p, **LONG) for p in ("Hi", random_ids(250), random_ids(300)))
    monkeypatch.setattr(forward, "available_memory_bytes", lambda: 0)
    drain(scheduler)
    assert isinstance(growing[-1], InputError) and isinstance(too_long[-1], InputError)
    assert short[-1].token_ids == expected
    with pytest.raises(InputError, match="--max-length"):
        Scheduler(model)


def test_the_memory_profile_gives_a_grown_cache_back(tiny):
    scheduler = Scheduler(orbitquant.load(tiny(tokenizer=True), calibration="none", profile="memory"))
    submit(scheduler, random_ids(300), **LONG)
    scheduler.step()
    assert scheduler.decoder.forward.capacity > FIRST_CAPACITY
    drain(scheduler)
    assert scheduler.decoder.forward.capacity == FIRST_CAPACITY


def test_after_a_broken_step_the_queue_is_still_served(model, monkeypatch):
    scheduler = Scheduler(model, rows=1)
    running, waiting = (submit(scheduler, "Hi", **LONG) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "advance", lambda _: 1 / 0)
        scheduler.step()
    drain(scheduler)
    assert isinstance(running[-1], ZeroDivisionError)
    assert waiting[-1].token_ids == model.generate("Hi", **LONG).token_ids
