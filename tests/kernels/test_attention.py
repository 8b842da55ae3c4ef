import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orbitquant.kernels.attention import Attention, PromptAttention
from orbitquant.kernels.cache import Cache
from orbitquant.kernels.kv_append import KvAppend
from tests.backends import CPU_BACKENDS, ORACLE, named_backend, relative_error, run, run_beside_oracle
from tests.kernels.inputs import filled_cache, in_pages, make_rows, random_rope

CACHE_TYPES = [torch.int8, torch.bfloat16]


def attend(dtype, lengths, head_size=64, group=3, *, capacity=700, window=0, biased=False, paged=False):
    """A row of length 0 is inactive. A row's data depends on its length alone."""

    def build(backend):
        device, count = backend.device, len(lengths)
        keys, values = torch.zeros(2, count, 2, capacity, head_size)
        queries = torch.zeros(count, 2 * group * head_size)
        for row, length in enumerate(lengths):
            generator = torch.Generator().manual_seed(length)
            keys[row, :, :length], values[row, :, :length] = torch.randn(2, 2, length, head_size, generator=generator)
            queries[row].normal_(0, 2, generator=generator)
        rows = make_rows(device, position=[n - 1 for n in lengths], active=[n > 0 for n in lengths], rope_offset=3)
        cache, rope = filled_cache(keys, values, lengths, dtype, device), random_rope(capacity + 3, 8, device)
        cache = in_pages(cache) if paged else cache
        bias = torch.randn(2 * head_size).to(device) if biased else None
        out = torch.full(queries.shape, torch.nan, device=device)
        return [Attention(rows, queries.to(device), cache, rope, head_size**-0.5, out, window, bias)], [out]

    return build


@given(
    dtype=st.sampled_from(CACHE_TYPES),
    lengths=st.lists(st.integers(1, 700), min_size=1, max_size=3),
    head_size=st.sampled_from([32, 64, 80, 128, 256, 512]),
    group=st.sampled_from([1, 2, 3, 4, 7, 16]),
    window=st.sampled_from([0, 0, 8, 300]),
    biased=st.booleans(),
    paged=st.booleans(),
)
def test_attention_equals_the_reference(backend, dtype, lengths, head_size, group, window, biased, paged):
    build = attend(dtype, [*lengths, 0], head_size, group, window=window, biased=biased, paged=paged)
    [(result, expected)] = run_beside_oracle(backend, build)
    assert relative_error(result, expected) < 1e-5
    assert not result[-1].any()


@pytest.mark.parametrize("dtype", CACHE_TYPES)
def test_capacity_and_neighbours_change_no_bit(backend, dtype):
    [alone] = run(backend, attend(dtype, [531], capacity=531))
    [among_others] = run(backend, attend(dtype, [1, 0, 531, 256, 1100], capacity=2048))
    assert torch.equal(alone[0], among_others[2])


@pytest.mark.parametrize("dtype", CACHE_TYPES)
@pytest.mark.parametrize("window", [0, 300])
def test_pages_change_no_bit(backend, dtype, window):
    whole, paged = (run(backend, attend(dtype, [128, 0, 129, 700], window=window, paged=p))[0] for p in (False, True))
    assert torch.equal(whole, paged)


@pytest.mark.parametrize("target", CPU_BACKENDS)
@given(
    dtype=st.sampled_from(CACHE_TYPES),
    start=st.integers(0, 270),
    count=st.integers(1, 70),
    head_size=st.sampled_from([16, 48, 64]),
    group=st.sampled_from([1, 3, 5]),
    window=st.sampled_from([0, 5, 150]),
)
def test_on_a_cpu_a_prompt_has_the_bits_of_its_rows(target, dtype, start, count, head_size, group, window):
    def build(on):
        cache = in_pages(filled_cache(*torch.randn(2, 1, 2, 340, head_size), [start + count], dtype, on.device))
        rows, rope = (
            make_rows(on.device, position=range(start, start + count), sequence=0),
            random_rope(1, 0, on.device),
        )
        queries, together, reversed_rows = 3 * torch.randn(3, count, 2 * group * head_size)
        ops = [
            Attention(rows, queries, cache, rope, 0.2, together, window),
            Attention(rows.flip(0), queries.flip(0), cache, rope, 0.2, reversed_rows, window),  # Which is no prompt.
        ]
        return ops, [together, reversed_rows]

    together, reversed_rows = run(named_backend(target), build)
    assert torch.equal(together, reversed_rows.flip(0))


@pytest.mark.parametrize("window", [0, 8, 400])
@pytest.mark.parametrize("start", [0, 250])
@pytest.mark.parametrize("biased", [False, True])
def test_prompt_attention_is_attention_row_by_row(backend, window, start, biased):
    def build(backend):
        device = backend.device
        cache = in_pages(filled_cache(*torch.randn(2, 2, 2, 300, 32), [0, start + 21], torch.bfloat16, device))
        rows = make_rows(device, position=range(start, start + 21), sequence=1)
        queries, out = torch.randn(21, 192).to(device), torch.empty(21, 192, device=device)
        bias = torch.randn(64).to(device) if biased else None
        arguments = (rows, queries, cache, random_rope(300, 16, device), 0.2, out, window, bias)
        if backend is ORACLE:
            return [Attention(*arguments)], [out]
        return [PromptAttention(*arguments, sequence=1, first_position=start, rope_offset=0)], [out]

    [(result, expected)] = run_beside_oracle(backend, build)
    assert relative_error(result, expected) < (1e-2 if backend.device.type == "cuda" else 1e-5)  # BF16 on a GPU


@pytest.mark.parametrize("outlier", ["key bias", "first token"])
def test_key_outliers_do_not_ruin_the_int8_cache(backend, outlier):
    torch.manual_seed(1)
    qkv, bias = torch.randn(256, 3, 8 * 128), torch.zeros(8, 128)
    if outlier == "key bias":
        bias[:, [62, 63, 126, 127]] = 400
    else:
        qkv[0, 1] *= 100
    angles = torch.arange(256)[:, None] * 1e6 ** -(torch.arange(64) / 64)

    def build(backend):
        device, dtype = backend.device, torch.float32 if backend is ORACLE else torch.int8
        rows, cache = make_rows(device, position=range(256), sequence=0), Cache.empty((1, 8, 256, 128), dtype, device)
        rope = random_rope(256, 64, device)
        rope.table.copy_(torch.cat([angles.cos(), angles.sin()], dim=1))
        queries, out = torch.empty(256, 1024, device=device), torch.empty(8, 1024, device=device)
        return [
            KvAppend(rows, qkv.flatten(1).to(device), rope, cache, queries),
            Attention(rows[-8:], queries[-8:], cache, rope, 128**-0.5, out, key_bias=bias.flatten().to(device)),
        ], [out]

    [(result, expected)] = run_beside_oracle(backend, build)
    errors = (result - expected).view(-1, 128).norm(dim=1) / expected.view(-1, 128).norm(dim=1)
    # A huge key's own score is off by about 0.6, which shows in the few queries that give it a middling weight.
    assert errors.quantile(1.0 if outlier == "key bias" else 0.9) < 0.02
