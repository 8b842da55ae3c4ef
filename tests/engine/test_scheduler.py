"""Requests that share a model: none can tell that it has neighbours."""

import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import orbitquant
from orbitquant import InputError, NumericalError
from orbitquant.kernels.graph import Stopwatch
from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.engine.step_queue import StepQueue
from orbitquant.runtime.engine.time_share import TimeShare
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.replies.reply import Delta
from tests.engine.tools import assert_no_page_leaks, drain, limit_pages, submit, tick
from tests.tiny_models import edited_copy, random_ids

LONG = dict(seed=1, max_new_tokens=30, ignore_eos=True)
VARIED = [
    dict(temperature=0),
    dict(temperature=1.5, top_k=0, top_p=1.0),
    dict(top_k=5, repetition_penalty=1.8),
    dict(negative_prompt=[5, 6], cfg_scale=2.0),
    dict(min_p=0.2, ignore_eos=True, capture_sampling=False),
    dict(stop=["e", "a", "1"]),
]


@pytest.fixture
def model(tiny):
    """It does not speculate, since these tests count steps and rows."""
    return orbitquant.load(tiny(tokenizer=True), calibration="none", device="cpu", threads=1, speculation=False)


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {}),
        ("llama", dict(kv="int8", profile="memory")),
        ("llama", dict(full_head=False)),
        ("phi3", {}),  # Its requests pass LongRoPE's length at different steps.
        ("gemma4_text, E2B", {}),
        ("gpt_oss, MXFP4", {}),
        ("qwen3_5_moe_text", {}),
    ],
)
@pytest.mark.parametrize("queue_depth", [1, 4])
def test_each_request_gets_what_it_would_alone(tiny, device, family, options, queue_depth):
    folder, options = tiny(family, tokenizer=True), options | dict(device=device, prompt_cache=device == "cpu")
    model = orbitquant.load(folder, calibration="none", threads=1, **options)
    model.scheduler.step_queue.depth = queue_depth
    requests = [
        (random_ids(250 if i == 9 else 3 + 2 * i, i), dict(seed=i, max_new_tokens=1 + 7 * i % 40, **VARIED[i % 6]))
        for i in range(18)
    ]
    jobs = [submit(model, prompt, **settings) for prompt, settings in requests]
    model.scheduler.run_until(
        lambda: any(shape.rows >= 4 for shape in model.scheduler.decoder.recorded_steps) or not model.scheduler.busy
    )
    assert model.scheduler.busy
    drain(model)
    for (prompt, settings), job in zip(requests, jobs, strict=True):
        (*pieces, result), alone = job.events, model.generate(prompt, **settings)
        assert (result.token_ids, result.finish_reason) == (alone.token_ids, alone.finish_reason)
        assert "".join(piece.text for piece in pieces) == result.text == alone.text
    assert_no_page_leaks(model)


def test_threads_share_steps_and_get_their_own_tokens(model):
    expected = [model.generate(f"Hi {i}", **LONG | dict(max_new_tokens=200)).token_ids for i in range(10)]
    together = threading.Barrier(10)

    def ask(i):
        together.wait()
        return model.generate(f"Hi {i}", **LONG | dict(max_new_tokens=200)).token_ids

    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(ask, range(10))) == expected
    assert max(shape.rows for shape in model.scheduler.decoder.recorded_steps) > 1


@pytest.mark.parametrize("draw", ["philox", "torch"])
def test_one_thread_may_read_more_streams_in_turn_than_there_are_rows(model, draw):
    streams = [model.stream(f"Hi {i}", draw=draw, **LONG) for i in range(10)]
    openings = [next(stream) for stream in streams]
    texts = [opening + "".join(stream) for opening, stream in zip(openings, streams, strict=True)]
    assert texts == [model.generate(f"Hi {i}", draw=draw, **LONG).text for i in range(10)]


def test_a_lone_request_takes_one_row_whatever_ran_before(model, monkeypatch):
    for count in [3] * 7 + [60]:
        submit(model, "Hi", **LONG | dict(max_new_tokens=count))
    rows, step = [], Decoder.step
    monkeypatch.setattr(Decoder, "step", lambda *given: rows.append(given[1].rows) or step(*given))
    drain(model)
    assert set(rows[-50:]) == {1}


def test_graphs_are_kept_from_request_to_request(model):
    steps = dict(model.scheduler.decoder.recorded_steps)
    model.generate("Hi", **LONG), model.generate("Ho", temperature=0, max_new_tokens=30)
    assert steps and model.scheduler.decoder.recorded_steps == steps


def test_a_long_prefill_lets_others_run_and_can_be_given_up(model, monkeypatch):
    monkeypatch.setattr("orbitquant.runtime.engine.time_share._PREFILL_TO_DECODE", 0)
    monkeypatch.setattr("orbitquant.runtime.engine.decoder._SLICE_ROW_LAYERS", 512)  # One layer of a chunk.
    stream = submit(model, "Hi", **LONG)
    tick(model, 4)
    long, before = submit(model, random_ids(2000), **LONG), len(stream.tokens)
    tick(model, 3)
    assert len(stream.tokens) == before + 3

    short = submit(model, "Ho", max_new_tokens=1)
    tick(model, 3)
    assert short.ended and not long.tokens
    long.cancelled = True
    tick(model)
    assert long.ended and not long.events
    drain(model)
    assert_no_page_leaks(model)
    assert model.generate(random_ids(2000), max_new_tokens=1).cached_tokens == 512


def test_ctrl_c_ends_a_prefill_between_layers_and_spares_the_others(model, monkeypatch):
    expected, beside, layers = model.generate("Hi", **LONG).token_ids, submit(model, "Hi", **LONG), []
    prefill = Decoder.prefill

    def interrupted(decoder, sequence, end):
        for done in prefill(decoder, sequence, end):
            layers.append(done)
            signal.raise_signal(signal.SIGINT)
            yield done

    tick(model, 4)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Decoder, "prefill", interrupted)
        model.generate(random_ids(2000))
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert len(layers) == 1 and model.scheduler.running == [beside]
    drain(model)
    assert beside.events[-1].token_ids == expected


def test_a_cancelled_request_gives_its_row_to_the_next(model):
    model.scheduler.rows = 1
    running, waiting, last = (submit(model, prompt, repetition_penalty=2.0, **LONG) for prompt in "abc")
    tick(model, 4)
    running.cancelled = waiting.cancelled = True
    drain(model)
    assert all(isinstance(event, Delta) for event in running.events) and not waiting.events
    assert last.events[-1].token_ids == model.generate("c", repetition_penalty=2.0, **LONG).token_ids


def test_nobody_overtakes_a_request_that_needs_two_rows(model):
    model.scheduler.rows = 2
    for guidance in ({}, dict(negative_prompt="x", cfg_scale=2), {}):
        submit(model, "a", **LONG, **guidance)
    tick(model)
    assert (len(model.scheduler.running), len(model.scheduler.waiting)) == (1, 2)


def test_guidance_is_refused_with_one_row(model):
    model.scheduler.rows = 1
    with pytest.raises(InputError, match="--rows"):
        model.generate("Hi", negative_prompt="x", cfg_scale=2)


def test_nan_in_one_row_stays_there(tiny, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][300] = torch.nan

    model = orbitquant.load(edited_copy(tiny(tokenizer=True), tmp_path / "nan", tensors=spoil), recipe="none")
    model.scheduler.rows = 2
    spoiled, beside, after = (submit(model, prompt, **LONG) for prompt in ([7, 300, 8], "Hi", "Hi"))
    drain(model)
    assert [type(event) for event in spoiled.events] == [NumericalError]
    assert beside.events[-1].token_ids == after.events[-1].token_ids == model.generate("Hi", **LONG).token_ids


def test_only_a_request_that_cannot_fit_alone_fails(model, monkeypatch):
    expected = model.generate("Hi", **LONG).token_ids
    limit_pages(model, monkeypatch, 2)
    growing, too_long, short = (submit(model, p, **LONG) for p in (random_ids(250), random_ids(300, 1), "Hi"))
    drain(model)
    assert "a cache of 257 positions" in str(growing.events[-1]) and isinstance(too_long.events[-1], InputError)
    assert short.events[-1].token_ids == expected
    assert_no_page_leaks(model)


def test_requests_without_a_token_limit_still_share_a_small_pool(model, monkeypatch):
    limit_pages(model, monkeypatch, 24)  # Each could take 16 pages.
    jobs = [submit(model, f"Hi {i}", **LONG | dict(max_new_tokens=2000)) for i in range(8)]
    model.scheduler.run_until(lambda: len(jobs[0].tokens) == 50)
    assert all(job.tokens for job in jobs)


def test_the_memory_profile_gives_a_grown_pool_back(tiny):
    model = orbitquant.load(tiny(tokenizer=True), calibration="none", profile="memory")
    [pool], job = model.scheduler.decoder.cache.pools, submit(model, random_ids(300), max_new_tokens=1500)
    model.scheduler.run_until(lambda: job.tokens)
    assert pool.size == 4
    job.cancelled = True
    drain(model)
    assert pool.size == 2


def test_after_a_broken_step_the_queue_is_still_served(model, monkeypatch):
    model.scheduler.rows = 1
    running, waiting = (submit(model, "Hi", **LONG) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(StepQueue, "advance", lambda *_: 1 / 0)
        model.scheduler.run_until(lambda: running.ended)
    drain(model)
    assert isinstance(running.events[-1], ZeroDivisionError)
    assert waiting.events[-1].token_ids == model.generate("Hi", **LONG).token_ids


def test_a_listener_that_fails_ends_only_its_own_request(model):
    def fail(event):
        if not isinstance(event, Delta):
            raise KeyError

    model.scheduler.submit(failing := model.begin_reply("Ho", Settings(max_new_tokens=3)).generation(fail))
    beside = submit(model, "Hi", **LONG)
    drain(model)
    assert isinstance(failing.error, KeyError) and beside.events[-1].token_ids == model.generate("Hi", **LONG).token_ids


def test_a_model_can_be_closed_within_a_turn_as_a_signal_handler_would(model):
    scheduler, job = model.scheduler, model.begin_reply("Hi", Settings(**LONG)).generation(lambda _: model.close())
    with pytest.raises(InputError, match="closed"):
        scheduler.complete([job])


def test_a_key_bias_on_the_torch_ops_stays_within_a_short_rope_table(tiny, device):
    model = orbitquant.load(tiny("qwen2"), recipe="none", backend="torch", device=device, max_length=300)
    assert len(model.generate(random_ids(290), **LONG).token_ids) == 10


def test_a_request_in_inference_mode_does_not_spoil_the_next(tiny):
    with torch.inference_mode():
        model = orbitquant.load(tiny(), calibration="none", device="cpu")
        first, logits = model.generate(random_ids(1200), **LONG), model.logits(random_ids(5))
    assert model.generate(random_ids(1200), **LONG).token_ids == first.token_ids
    assert torch.equal(model.logits(random_ids(5)), logits)


@pytest.mark.parametrize("closes", [True, False])
def test_the_weights_and_the_cache_are_freed_without_the_collector(tiny, device, closes):
    model = orbitquant.load(tiny(tokenizer=True), calibration="none", device=device)
    next(stream := model.stream("Hi", **LONG))
    parts = [weakref.ref(part) for part in (model.network, model.scheduler.decoder.cache.pools[0])]
    gc.disable()
    try:
        if closes:
            model.close()
        else:
            del model, stream
        assert not any(part() for part in parts)
    finally:
        gc.enable()


def test_only_a_very_short_prompt_overtakes_a_chunk_that_has_begun(model, monkeypatch):
    monkeypatch.setattr("orbitquant.runtime.engine.decoder._SLICE_ROW_LAYERS", 1)
    jobs = []
    for length in (2000, 1000, 500):
        jobs.append(submit(model, random_ids(length, length), max_new_tokens=1))
        tick(model)
    while not jobs[-1].ended:
        assert sum(job.is_within_chunk for job in jobs) <= 1
        tick(model)
    assert not jobs[0].ended and not jobs[1].ended


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("recipe", ["w8", "none"])
def test_nan_in_one_prompt_reaches_no_other(tiny, family, recipe):
    model = orbitquant.load(tiny(family), recipe=recipe, calibration="none", device="cpu", threads=1)
    opening = random_ids(300)
    clean = [opening + [first] * 20 for first in (5, 6)]
    expected = [model.generate(prompt, **LONG).token_ids for prompt in clean]
    model.scheduler.clear_cache()
    # A quantizer refuses NaN, so it is planted afterwards, in the scale of one token's embedding.
    model.network.embedding.table.scales[300] = torch.nan
    earlier = random_ids(200, 1)
    model.generate(earlier, max_new_tokens=1)
    cache = model.scheduler.decoder.cache
    pages_before = set(cache.pools[0].idle)
    snapshots_before = set(cache.snapshots.saved) if cache.states else None

    with pytest.raises(NumericalError):
        model.generate([*opening, 300, *random_ids(400, 2)])
    assert set(cache.pools[0].idle) == pages_before
    assert (set(cache.snapshots.saved) if cache.states else None) == snapshots_before
    assert_no_page_leaks(model)
    results = [model.generate(prompt, **LONG) for prompt in clean]
    assert [result.token_ids for result in results] == expected and results[0].cached_tokens == 0
    assert model.generate(earlier, max_new_tokens=1).cached_tokens >= 191


@pytest.mark.gpu
def test_a_gpu_has_at_most_two_slices_in_flight(tiny, monkeypatch):
    model = orbitquant.load(tiny(num_hidden_layers=5), calibration="none", device="cuda")
    monkeypatch.setattr("orbitquant.runtime.engine.decoder._SLICE_ROW_LAYERS", 1)
    launched, awaited, in_flight = set(), set(), []

    class Watched(Stopwatch):
        def stop(self):
            super().stop()
            launched.add(self)
            in_flight.append(len(launched - awaited))

        def seconds(self):
            awaited.add(self)
            return super().seconds()

    monkeypatch.setattr("orbitquant.runtime.engine.scheduler.Stopwatch", Watched)
    model.generate(random_ids(40), max_new_tokens=1)
    assert len(in_flight) > 5 and max(in_flight) == 2


def test_prefill_gets_four_times_a_step_s_time_on_the_device():
    share = TimeShare(torch.device("cuda", 0))
    slices_before_steps = []
    for _ in range(4):
        share.add_step(0.010)
        slices_before_steps.append(0)
        while not share.step_is_due:
            share.add_slice(SimpleNamespace(seconds=lambda: 0.0041))
            slices_before_steps[-1] += 1
    assert slices_before_steps == [11, 10, 10, 10]


@pytest.mark.gpu
def test_a_gpu_s_warm_up_continues_a_prompt(tiny, monkeypatch):
    chunks, prefill = [], Decoder.prefill

    def noting(decoder, sequence, end):
        chunks.append((sequence.length, end))
        return prefill(decoder, sequence, end)

    monkeypatch.setattr(Decoder, "prefill", noting)
    orbitquant.load(tiny(), calibration="none", device="cuda").generate(random_ids(100), max_new_tokens=1)
    assert chunks == [(0, 16), (16, 32), (0, 100)]
