"""The memory budget: what it plans, that the plan holds, and what happens when memory runs out all the same."""

import json
import weakref

import pytest
import torch

import orbitquant
from benchmarks.models import SHAPES
from orbitquant import InputError
from orbitquant.kernels.cache import PAGE_POSITIONS
from orbitquant.runtime.engine import budget, decoder
from orbitquant.runtime.engine.footprint import Footprint, weight_bytes
from orbitquant.runtime.engine.job import Job
from orbitquant.runtime.families import describe
from orbitquant.runtime.network.mixers import AttentionMixer
from orbitquant.runtime.network.workspace import Workspace
from orbitquant.runtime.store.sizes import stored_bytes
from orbitquant.runtime.support.checks import MAX_COUNT
from tests.engine.tools import assert_no_page_leaks, drain, limit_pages, submit, tick
from tests.pretend_gpu import is_installed
from tests.pretend_gpu.memory import MEMORY
from tests.tiny_models import random_ids

ASK = dict(seed=1, max_new_tokens=6, ignore_eos=True)
ON_CPU = dict(calibration="none", device="cpu", threads=1)
ON_GPU = dict(calibration="none", device="cuda")
LONG = dict(max_position_embeddings=65536)
RTX_4090_BYTES = 25.2e9
DRIVER_BYTES = 0.5e9  # What it takes for a process.


def on_the_pretend_gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not is_installed(), reason="a real GPU cannot be shrunk")(test))


@pytest.fixture(autouse=True)
def no_other_models(monkeypatch):
    """Hides what the models of other tests have been promised."""
    monkeypatch.setattr(budget, "_BUDGETS", weakref.WeakSet())


def leave_free(monkeypatch, size):
    monkeypatch.setattr(budget, "free_bytes", lambda device: size)


def plan_on_a_card(monkeypatch, architecture, weights, card, tower_bytes=0):
    """A model's footprint on a card of so many bytes, and its default max_length there."""
    leave_free(monkeypatch, card - DRIVER_BYTES - weights)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, card))
    options = dict(native=True, quantized=True, tower_bytes=tower_bytes, gpu_bytes=card)
    footprint = Footprint(architecture, "cuda", torch.int8, **options)
    length = budget.default_max_length([footprint], torch.device("cuda", 0), architecture.context)
    assert DRIVER_BYTES + weights + footprint.total_bytes(length) < card
    return footprint, length


def test_a_24_gb_card_holds_a_conversation_of_50000_tokens_with_qwen_27b(shared, monkeypatch):
    architecture = describe(json.loads((shared / "data/configs/Qwen3.5-27B.json").read_text()))
    coarse_head = architecture.vocabulary * architecture.width // 2
    weights = weight_bytes(architecture, 4.5, 8) + coarse_head
    assert 17.0e9 < weights < 17.2e9  # With the MTP layer.
    footprint, length = plan_on_a_card(monkeypatch, architecture, weights, RTX_4090_BYTES)
    assert 50_000 < length < architecture.context
    # These are computed by hand from the config: 16 layers and the MTP layer with 4 heads of 256, 48 layers with a
    # state, and the MTP layer's hidden state.
    assert footprint.pools[0].page_bytes == PAGE_POSITIONS * 17 * 2 * 4 * (256 + 4)
    assert footprint.state_bytes == 48 * 4 * (3 * 10240 + 48 * 128 * 128) + 4 * 5120


def test_a_24_gb_card_holds_a_conversation_of_50000_tokens_with_qwen4_35b(monkeypatch):
    architecture = describe(SHAPES["qwen4-35b-a3b"] | dict(ngram_vocab_size_base=20_000_000))
    weights = stored_bytes(architecture, "w4a8", 4.5)  # With the MTP layer.
    assert plan_on_a_card(monkeypatch, architecture, weights, RTX_4090_BYTES)[1] > 50_000

    # A tower's room shortens the default, which leaves two margins. A max_length that is given needs only one.
    footprint, _ = plan_on_a_card(monkeypatch, architecture, weights, RTX_4090_BYTES, tower_bytes=1.11e9)
    assert footprint.total_bytes(50_000) < budget.spare_bytes(torch.device("cuda", 0))


def test_a_16_gb_card_holds_a_conversation_of_50000_tokens_with_gpt_oss_20b(shared, monkeypatch):
    architecture = describe(json.loads((shared / "data/configs/gpt-oss-20b.json").read_text()))
    weights = stored_bytes(architecture, "w4a8", 4.5)
    experts = 24 * 32 * 3 * 2880 * 2880 * 17 // 32
    assert 1.8e9 < weights - experts < 1.9e9  # Attention, the two tables and the head's copy.
    footprint, length = plan_on_a_card(monkeypatch, architecture, weights, 16e9)
    assert length > 50_000
    assert footprint.pools[0].page_bytes == footprint.pools[128].page_bytes == PAGE_POSITIONS * 12 * 2 * 8 * (64 + 4)


@pytest.mark.parametrize(
    "card, cache_type, chunk_size", [(85e9, torch.int8, 2048), (25e9, torch.int8, 1024), (25e9, torch.bfloat16, 2048)]
)
def test_a_small_card_has_smaller_chunks_where_they_change_no_bit(shared, card, cache_type, chunk_size):
    architecture = describe(json.loads((shared / "data/configs/Qwen3.5-27B.json").read_text()))
    assert (
        Footprint(architecture, "cuda", cache_type, native=True, quantized=True, gpu_bytes=card).chunk_size
        == chunk_size
    )


def workspace_bytes(work):
    parts = [*work._activations.values(), *work._routings.values()]
    tensors = [*work._floats.values(), *(value for part in parts for value in vars(part).values())]
    own = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))
    return own + sum(map(workspace_bytes, work._for_slots.values()))


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", dict(recipe="none")),
        ("qwen3_5_moe_text", {}),
        ("qwen4_text", {}),
        ("granitemoehybrid", dict(fuse_rms_quant=False)),
        ("gemma4_text, E2B", {}),
        ("gpt_oss, MXFP4", {}),
        ("gemma4_text, experts", dict(backend="torch")),
    ],
)
def test_a_footprint_matches_what_is_allocated(tiny, monkeypatch, family, options):
    model = orbitquant.load(tiny(family), **ON_CPU, **options)
    cache, workspaces = model.scheduler.decoder.cache, []
    monkeypatch.setattr(decoder, "Workspace", lambda *given: workspaces.append(Workspace(*given)) or workspaces[-1])
    model.logits(random_ids(100), prefill=100)

    footprint = cache.footprint
    assert 0.5 < workspace_bytes(workspaces[0]) / (100 * footprint.row_bytes) <= 1
    assert {pool.window: pool.page_bytes for pool in cache.pools} == {
        window: pool.page_bytes for window, pool in footprint.pools.items()
    }
    assert footprint.state_bytes == (cache.states.table[0].nbytes if cache.states else 0)


def test_the_default_length_follows_the_free_memory_and_changes_no_token(tiny, monkeypatch):
    folder = tiny(tokenizer=True, **LONG)
    roomy = orbitquant.load(folder, **ON_CPU)
    expected = roomy.generate(random_ids(1500), **ASK).token_ids
    leave_free(monkeypatch, roomy.scheduler.decoder.cache.footprint.total_bytes(30_000))
    assert roomy.max_length == 65536
    roomy.close()

    with orbitquant.load(folder, **ON_CPU) as tight:
        alone = tight.max_length
        assert 2048 <= alone < 30_000
        assert tight.scheduler.decoder.cache.pools[0].limit * PAGE_POSITIONS >= alone
        assert tight.generate(random_ids(1500), **ASK).token_ids == expected
        with orbitquant.load(folder, **ON_CPU) as second:
            assert second.max_length < alone
    with orbitquant.load(folder, draft_model=folder, **ON_CPU) as with_draft:
        assert with_draft.max_length < alone / 2
    with orbitquant.load(folder, max_length=60_000, **ON_CPU) as asked:
        assert asked.max_length == 60_000
        with pytest.raises(InputError, match="does not fit in the free memory"):
            asked.generate(random_ids(50_000))


def test_a_request_without_a_token_limit_claims_little(tiny):
    model = orbitquant.load(tiny(tokenizer=True, **LONG), **ON_CPU)
    for length in (300, 600):
        job = submit(model, random_ids(length), max_new_tokens=MAX_COUNT)
        tick(model, 3)
        job.cancelled = True
        drain(model)
    assert model.scheduler.decoder.cache.pools[0].size <= 32


@pytest.mark.parametrize("family, prompt_cache", [("llama", False), ("gemma4_text", True), ("qwen3_5_text", True)])
def test_requests_that_outgrow_their_claims_take_turns_and_keep_their_tokens(tiny, monkeypatch, family, prompt_cache):
    model = orbitquant.load(tiny(family, tokenizer=True), prompt_cache=prompt_cache, **ON_CPU)
    ask = ASK | dict(max_new_tokens=400, repetition_penalty=1.2)
    prompts = [random_ids(100, seed) for seed in range(3)]
    expected = [result.token_ids for result in model.generate_many(prompts, **ask)]
    model.scheduler.clear_cache()

    preempted = []
    preempt = Job.preempt
    monkeypatch.setattr(Job, "preempt", lambda job, given: preempted.append(job) or preempt(job, given))
    monkeypatch.setattr("orbitquant.runtime.engine.allocator._CLAIMED_POSITIONS", 20)
    limit_pages(model, monkeypatch, 5)  # Each request comes to need 4.
    jobs = [submit(model, prompt, **ask) for prompt in prompts]
    model.scheduler.run_until(lambda: len(jobs[0].tokens) >= 20)
    assert all(job.tokens for job in jobs)
    drain(model)
    assert [job.tokens for job in jobs] == expected
    assert preempted and jobs[0] not in preempted
    assert_no_page_leaks(model)


def test_a_request_is_not_preempted_if_that_would_change_its_bits(tiny, monkeypatch):
    model = orbitquant.load(tiny(tokenizer=True), backend="torch", prompt_cache=False, **ON_CPU)
    monkeypatch.setattr("orbitquant.runtime.engine.allocator._CLAIMED_POSITIONS", 1)
    limit_pages(model, monkeypatch, 2)
    first, second = (submit(model, random_ids(125, seed), **ASK) for seed in range(2))
    model.scheduler.run_until(lambda: first.ended)
    assert not second.tokens
    drain(model)
    assert len(first.tokens) == len(second.tokens) == 6


def test_a_pool_that_cannot_grow_as_planned_keeps_its_pages_and_takes_what_there_is(tiny, monkeypatch):
    model = orbitquant.load(tiny(tokenizer=True), **ON_CPU)
    prompt, empty_cache = random_ids(1200), AttentionMixer.empty_cache
    expected = model.generate(prompt, **ASK).token_ids
    model.scheduler.clear_cache()
    model.generate(prompt[:500], max_new_tokens=1)

    def short_of_memory(mixer, pages, *rest):
        if pages > 11 and mixer is model.network.layers[1].mixer:
            raise torch.OutOfMemoryError
        return empty_cache(mixer, pages, *rest)

    monkeypatch.setattr(AttentionMixer, "empty_cache", short_of_memory)
    result = model.generate(prompt, **ASK)
    assert (result.token_ids, result.cached_tokens) == (expected, 500)
    with pytest.raises(InputError, match="does not fit in the free memory"):
        model.generate(random_ids(1600, 1))
    [pool] = model.scheduler.decoder.cache.pools
    assert {len(cache.keys) for cache in pool.caches.values()} == {pool.size}
    assert_no_page_leaks(model)


@pytest.mark.parametrize(
    "options, cause",
    [(dict(backend="torch"), "Use --backend auto"), (dict(dtype="fp32"), "no kernel computes in fp32")],
)
def test_a_model_that_cannot_fit_expanded_is_refused_before_it_is_quantized(tiny, monkeypatch, options, cause):
    monkeypatch.setattr("orbitquant.runtime.store.placement.free_bytes", lambda device: 200_000)
    monkeypatch.setattr("orbitquant.runtime.load.quantized_copy", lambda *_: pytest.fail("it was quantized"))
    with pytest.raises(InputError, match="expands the weights to") as refusal:
        orbitquant.load(tiny(), **ON_CPU, **options)
    assert cause in str(refusal.value)


@on_the_pretend_gpu
@pytest.mark.parametrize("kv", ["int8", "bf16"])
def test_a_conversation_fills_the_default_length_of_a_small_gpu(tiny, monkeypatch, kv):
    monkeypatch.setattr(budget, "_GPU_MARGIN", 0)
    monkeypatch.setattr("orbitquant.runtime.engine.footprint._CHUNK_SHARE", 0)  # So that both GPUs have small chunks.
    folder = tiny("qwen3_5_text", head_dim=64, num_key_value_heads=4, max_position_embeddings=16384)
    with orbitquant.load(folder, kv=kv, **ON_GPU) as roomy:
        needed = roomy.scheduler.decoder.cache.footprint.total_bytes(4096)

    with MEMORY.leaving(needed + 1_000_000), orbitquant.load(folder, kv=kv, **ON_GPU) as model:
        assert model.max_length == 4096
        history = []
        for turn, length in enumerate((2100, 1900, 4090)):
            known = max(0, len(history) - 1)
            history += random_ids(length, turn)[: 4090 - len(history)]
            result = model.generate(history, **ASK | dict(max_new_tokens=MAX_COUNT if turn == 2 else 6))
            assert (result.cached_tokens, len(result.token_ids)) == (known, 6)
            history += result.token_ids
        assert MEMORY.refusals == 0


@on_the_pretend_gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_prefill_that_runs_out_of_memory_goes_on_in_halves(tiny, monkeypatch, family):
    model = orbitquant.load(tiny(family), **ON_GPU)
    ids, engine = random_ids(600), model.scheduler.decoder
    monkeypatch.setattr(decoder, "_SLICE_ROW_LAYERS", 1)
    engine.chunk_size = 300
    whole = model.generate(ids, logprobs=0, **ASK).logprobs
    model.scheduler.clear_cache()

    # Another program takes the memory in the second chunk, after the first layer has advanced its state.
    chunks, record = [], model.network.backend.record
    job = submit(model, ids, logprobs=0, **ASK)
    model.scheduler.run_until(lambda: job.sequences and job.sequences[0].length and job.is_within_chunk)

    def record_once_short(ops):
        chunks.append(job.sequences[0].chunk_limit)
        if len(chunks) == 1:
            with MEMORY.leaving(0):
                torch.empty(1, device="cuda")
        return record(ops)

    monkeypatch.setattr(model.network.backend, "record", record_once_short)
    drain(model)
    assert chunks[1] < 151
    assert job.events[-1].logprobs == whole


@on_the_pretend_gpu
def test_a_prefill_halves_until_it_fits_unless_that_would_change_its_bits(tiny, monkeypatch):
    ids = random_ids(900)
    leave_free(monkeypatch, 1 << 30)  # The plan knows nothing of the shortage.
    exact = orbitquant.load(tiny(), **ON_GPU)
    inexact = orbitquant.load(tiny(), kv="bf16", prompt_cache=False, **ON_GPU)
    expected = exact.logits(ids, prefill=900)
    with MEMORY.leaving(300 * exact.scheduler.decoder.cache.footprint.row_bytes):
        assert torch.equal(exact.logits(ids, prefill=900), expected)
        assert MEMORY.refusals >= 2
        with pytest.raises(torch.OutOfMemoryError):
            inexact.generate(ids, **ASK)
        assert len(inexact.generate(ids[:20], **ASK).token_ids) == 6


@on_the_pretend_gpu
def test_recorded_steps_beyond_the_plan_are_dropped_only_if_memory_is_short(tiny, monkeypatch):
    model = orbitquant.load(tiny(), speculation=False, **ON_GPU)
    monkeypatch.setattr(Footprint, "steps_bytes", lambda *_: 0)
    monkeypatch.setattr("orbitquant.runtime.engine.time_share._PREFILL_TO_DECODE", 0)
    prompts, steps = [[5], [6], [7]], model.scheduler.decoder.recorded_steps
    ask = ASK | dict(max_new_tokens=20)
    expected = model.generate_many(prompts[:2], **ask)[0].token_ids
    assert {shape.rows for shape in steps} == {1, 2}
    with MEMORY.leaving(500_000):
        assert model.generate_many(prompts, **ask)[0].token_ids == expected
    assert len(steps) == 1
