from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from orbitquant.kernels.attention import Attention, PromptAttention
from orbitquant.kernels.cache import Cache, rotate_heads
from orbitquant.kernels.kv_append import KvAppend, Rope
from orbitquant.kernels.op import absmax_int8
from orbitquant.runtime.network.balance import balancing_factors
from tests.backends import ORACLE, named_backend, relative_error, run, run_beside_oracle
from tests.kernels.inputs import filled_cache, in_pages, make_rows, random_rope

CACHE_TYPES = [torch.int8, torch.bfloat16]


def attend(dtype, lengths, head_size=64, group=3, *, capacity=700, window=0, biased=False, paged=False, pairs=8):
    """A row of length 0 is inactive. A row's data depends on its length alone."""

    def build(backend):
        device = backend.device
        count = len(lengths)
        keys, values = torch.zeros(2, count, 2, capacity, head_size)
        queries = torch.zeros(count, 2 * group * head_size)
        for row, length in enumerate(lengths):
            generator = torch.Generator().manual_seed(length)
            keys[row, :, :length], values[row, :, :length] = torch.randn(2, 2, length, head_size, generator=generator)
            queries[row].normal_(0, 2, generator=generator)
        rows = make_rows(device, position=[n - 1 for n in lengths], active=[n > 0 for n in lengths], rope_offset=3)
        cache = filled_cache(keys, values, lengths, dtype, device)
        rope = random_rope(capacity + 3, pairs, device)
        cache = in_pages(cache) if paged else cache
        bias = torch.randn(2 * head_size).to(device) if biased else None
        out = torch.full(queries.shape, torch.nan, device=device)
        return [Attention(rows, queries.to(device), cache, rope, head_size**-0.5, out, window, bias)], [out]

    return build


def prompt(dtype, start, count, head_size=32, group=3, *, window=0, biased=False, spoil=None):
    """`spoil` may change the keys and values [heads, positions, head_size] before they are cached."""

    def build(backend):
        device = backend.device
        end = start + count
        keys, values = torch.randn(2, 2, 2, end + 5, head_size)
        if spoil:
            spoil(keys[1], values[1])
        cache = in_pages(filled_cache(keys, values, [0, end], dtype, device))
        rows = make_rows(device, position=range(start, end), sequence=1)
        queries, out = (3 * torch.randn(2, count, 2 * group * head_size)).to(device)
        bias = torch.randn(2 * head_size).to(device) if biased else None
        arguments = (rows, queries, cache, random_rope(end, 8, device), head_size**-0.5, out, window, bias)
        return [PromptAttention(*arguments, sequence=1, first_position=start, rope_offset=0)], [out]

    return build


@pytest.mark.parametrize("dtype", CACHE_TYPES)
def test_no_later_row_sees_the_positions_before_the_first_key(backend, dtype):
    lengths = [1, 2, 65, 600]

    def from_position_1(on):
        [op], outputs = attend(dtype, lengths)(on)
        return [replace(op, first_key=1)], outputs

    [(result, expected)] = run_beside_oracle(backend, from_position_1)
    assert relative_error(result, expected) < 1e-4
    for row, length in enumerate(lengths):
        [windowed] = run(ORACLE, attend(dtype, [length], window=max(1, length - 1)))
        assert relative_error(expected[row], windowed[0]) < 1e-5


@pytest.mark.parametrize("dtype", CACHE_TYPES)
@pytest.mark.parametrize("start, count, window", [(0, 6, 0), (450, 150, 40), (2100, 20, 1600)])
def test_the_rows_of_an_image_see_its_later_ones(backend, float32_sdpa, dtype, start, count, window):
    image = slice(2, count - 1)

    def two_way(on):
        [op], outputs = prompt(dtype, start, count, window=window)(on)
        last_keys = torch.arange(start, start + count, dtype=torch.int32)
        last_keys[image] = start + image.stop - 1
        return [replace(op, last_keys=last_keys.to(on.device))], outputs

    def from_the_images_end(on):
        """Each of the image's queries alone, with a window that reaches back as far as its own does."""
        [op], outputs = prompt(dtype, start, count, window=window)(on)
        last_row = op.rows[image.stop - 1 : image.stop]
        ops = [op]
        for row in range(image.start, image.stop):
            wider = window + image.stop - 1 - row if window else 0
            ops.append(
                Attention(last_row, op.queries[row, None], op.cache, op.rope, op.scale, op.out[row, None], wider)
            )
        return ops, outputs

    [result], [expected] = run(backend, two_way), run(ORACLE, from_the_images_end)
    assert relative_error(result, expected) < 1e-4
    assert relative_error(run(ORACLE, two_way)[0], expected) < 1e-5


def in_steps(build, rows):
    """The same prompt, as decode steps of so many rows."""

    def build_steps(backend):
        [op], outputs = build(backend)
        parts = zip(op.rows.split(rows), op.queries.split(rows), op.out.split(rows), strict=True)
        steps = [
            Attention(some, queries, op.cache, op.rope, op.scale, out, op.window, op.key_bias, sinks=op.sinks)
            for some, queries, out in parts
        ]
        return steps, outputs

    return build_steps


def on_portable_kernels(build):
    return run(named_backend("portable"), build)


@given(
    dtype=st.sampled_from(CACHE_TYPES),
    lengths=st.lists(st.integers(1, 700), min_size=1, max_size=3),
    head_size=st.sampled_from([16, 32, 64, 80, 96, 128, 256, 512]),
    group=st.sampled_from([1, 2, 3, 4, 7, 16]),
    window=st.sampled_from([0, 0, 8, 300]),
    biased=st.booleans(),
    paged=st.booleans(),
    pairs=st.sampled_from([3, 8]),
)
def test_attention_equals_the_reference(backend, dtype, lengths, head_size, group, window, biased, paged, pairs):
    build = attend(dtype, [*lengths, 0], head_size, group, window=window, biased=biased, paged=paged, pairs=pairs)
    [(result, expected)] = run_beside_oracle(backend, build)
    assert not result[-1].any()
    if dtype == torch.bfloat16:
        assert relative_error(result, expected) < 1e-5
    elif not biased:
        assert torch.equal(result, expected)
    else:  # Torch adds the bias's share in another order, which now and then rounds a weight the other way.
        assert relative_error(result, expected) < 1e-3
    if biased and (dtype == torch.int8 or backend.name == "cpu"):
        assert torch.equal(result, *on_portable_kernels(build))


@pytest.mark.parametrize("options", [{}, {"window": 300}, {"biased": True}, {"head_size": 80}, {"head_size": 6}])
def test_integers_come_close_to_float32(options):
    lengths = [1, 70, 700]
    [result], [expected] = (run(ORACLE, attend(t, lengths, pairs=3, **options)) for t in (torch.int8, torch.float32))
    assert relative_error(result, expected) < 0.015


def test_a_first_token_that_draws_most_attention_leaves_the_others_their_share():
    """Weights that were rounded relative to that token's would all be zero."""
    keys, values = torch.zeros(2, 1, 1, 4096, 32)
    keys[0, 0, 0, 0] = 8
    values[0, 0, 1:] = 1
    queries = torch.eye(1, 32)
    out = torch.empty(1, 32)
    cache = Cache.holding(keys, values, torch.int8)
    rows = make_rows("cpu", position=[4095])
    Attention(rows, queries, cache, random_rope(1, 0, "cpu"), 1.0, out).reference()
    torch.testing.assert_close(out, torch.full_like(out, 4095 / (4095 + torch.e**8)), rtol=1e-3, atol=0)


def test_the_largest_levels_overflow_no_sum(backend):
    def build(backend):
        keys = torch.zeros(1, 1, 64, 512)
        keys[0, 0, :, 0] = torch.tensor([1.0, -1.0]).repeat(32)  # Rotated, all their elements are 127 or -127.
        cache = filled_cache(keys, torch.ones_like(keys), [64], torch.int8, backend.device)
        queries = torch.cat([torch.eye(1, 512), torch.zeros(1, 512)], dim=1).to(backend.device)
        rows = make_rows(backend.device, position=[63])
        out = torch.empty_like(queries)
        return [Attention(rows, queries, cache, random_rope(1, 0, backend.device), 1.0, out)], [out]

    [(result, expected)] = run_beside_oracle(backend, build)
    assert torch.equal(result, expected)
    assert relative_error(result, torch.ones_like(result)) < 0.01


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


@settings(max_examples=10)
@given(
    start=st.sampled_from([0, 1, 60, 470, 1000]),
    count=st.integers(1, 70),
    head_size=st.sampled_from([16, 48, 64]),
    group=st.sampled_from([1, 3, 5]),
    window=st.sampled_from([0, 5, 150]),
    biased=st.booleans(),
    rows=st.sampled_from([3, 8]),
)
@pytest.mark.parametrize("dtype", CACHE_TYPES)
def test_a_prompt_has_the_bits_of_its_steps(backend, dtype, start, count, head_size, group, window, biased, rows):
    build = prompt(dtype, start, count, head_size, group, window=window, biased=biased)
    [result] = run(backend, build)
    if dtype == torch.bfloat16 and backend.name != "cpu":  # That is PyTorch's attention, and in BF16 on a GPU.
        [expected] = on_portable_kernels(in_steps(build, rows))
        assert relative_error(result, expected) < (2e-2 if backend.device.type == "cuda" else 1e-5)
        return
    assert torch.equal(result, *run(backend, in_steps(build, rows)))
    assert torch.equal(result, *on_portable_kernels(in_steps(build, 1)))


@pytest.mark.parametrize("window", [0, 8, 400])
@pytest.mark.parametrize("start", [0, 250, 9000])
@pytest.mark.parametrize("biased", [False, True])
def test_in_torch_a_prompt_is_attention_row_by_row(window, start, biased):
    count = 21 if start == 9000 else 530
    for dtype, tolerance in ((torch.bfloat16, 1e-5), (torch.int8, 1e-3 if biased else 0)):
        build = prompt(dtype, start, count, 16, 2, window=window, biased=biased)
        assert relative_error(*run(ORACLE, build), *run(ORACLE, in_steps(build, 106))) <= tolerance


def test_pytorchs_attention_reads_an_int8_cache_too():
    [op], [out] = prompt(torch.int8, 250, 21, 48)(ORACLE)
    op.reference()
    by_sdpa = replace(op, out=torch.empty_like(out))
    by_sdpa.attend_by_sdpa()
    assert relative_error(by_sdpa.out, out) < 0.02


def check_that_a_nan_reaches_only_those_who_see_it(backend, dtype, window):
    for part, poison in ((0, torch.nan), (1, torch.nan), (1, torch.inf)):

        def spoil(*tables, part=part, poison=poison):
            tables[part][0, 110, 3] = poison

        [clean] = run(backend, prompt(dtype, 100, 40, 16, 1, window=window))
        [result] = run(backend, prompt(dtype, 100, 40, 16, 1, window=window, spoil=spoil))
        sees_it = torch.zeros(40, 2, dtype=torch.bool)
        sees_it[10 : 10 + (window or 30), 0] = True
        assert torch.equal(~result.view(40, 2, 16).isfinite().all(dim=2), sees_it)
        assert torch.equal(result.view(40, 2, 16)[~sees_it], clean.view(40, 2, 16)[~sees_it])


@pytest.mark.parametrize("dtype", CACHE_TYPES)
@pytest.mark.parametrize("window", [0, 8])
def test_a_nan_reaches_only_the_rows_that_see_it(backend, dtype, window):
    check_that_a_nan_reaches_only_those_who_see_it(backend, dtype, window)


@pytest.mark.parametrize("dtype", CACHE_TYPES)
@pytest.mark.parametrize("window", [0, 8])
def test_in_torch_too_a_nan_reaches_only_the_rows_that_see_it(dtype, window):
    check_that_a_nan_reaches_only_those_who_see_it(ORACLE, dtype, window)


def attend_to_outliers(qkv, dtype, *, key_bias=None, norms=()):
    """Caches 256 positions of qkv [256, 3, 8 heads * 128], and gives the attention of the last 8."""
    angles = torch.arange(256)[:, None] * 1e6 ** -(torch.arange(64) / 64)

    def build(backend):
        device = backend.device
        rows = make_rows(device, position=range(256), sequence=0)
        cache = Cache.empty((1, 8, 256, 128), dtype, device)
        rope = Rope(torch.cat([angles.cos(), angles.sin()], dim=1).to(device))
        queries = torch.empty(256, 1024, device=device)
        out = torch.empty(8, 1024, device=device)
        bias = None if key_bias is None else key_bias.to(device)
        ops = [
            KvAppend(rows, qkv.flatten(1).to(device), rope, cache, queries, *(norm.to(device) for norm in norms)),
            Attention(rows[-8:], queries[-8:], cache, rope, 128**-0.5, out, key_bias=bias),
        ]
        return ops, [out, queries[-8:], cache.keys, cache.values]

    return build


def worst_heads_error(result, expected):
    expected = expected.reshape(-1, 128)
    return ((result.view(-1, 128) - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.fixture
def qkv():
    return torch.randn(256, 3, 8 * 128, generator=torch.Generator().manual_seed(1))


def test_a_large_key_bias_does_not_ruin_the_int8_cache(backend, qkv):
    bias = torch.zeros(8, 128)
    bias[:, [62, 63, 126, 127]] = 400
    result, *_ = run(backend, attend_to_outliers(qkv, torch.int8, key_bias=bias.flatten()))
    expected, *_ = run(ORACLE, attend_to_outliers(qkv, torch.float32, key_bias=bias.flatten()))
    assert worst_heads_error(result, expected) < 0.02


def test_large_weights_of_a_key_norm_do_not_ruin_the_int8_cache(backend, qkv):
    key_norm = torch.ones(8, 128)
    key_norm[:, [5, 51, 69, 115]] = 64
    norms = (1 / key_norm.flatten(), key_norm.flatten())
    factors = balancing_factors(*norms, 128, 64).flatten()
    result, *_ = run(backend, attend_to_outliers(qkv, torch.int8, norms=(norms[0] * factors, norms[1] / factors)))
    expected, *_ = run(ORACLE, attend_to_outliers(qkv, torch.float32, norms=norms))
    assert worst_heads_error(result, expected) < 0.02


def test_a_huge_first_key_costs_only_the_rounding_of_its_own_score(backend, qkv):
    """A key 100 times the usual size has 100 times the usual error in its score, under any INT8 scheme.

    So the expected result takes that one score from the rounded query and key, and all else from float32.
    """

    def rounded(heads):
        levels, scales = absmax_int8(rotate_heads(heads))
        return levels * scales[..., None] * 128**-0.5

    qkv[0, 1] *= 100
    result, *_ = run(backend, attend_to_outliers(qkv, torch.int8))

    _, queries, [keys], [values] = run(ORACLE, attend_to_outliers(qkv, torch.float32))
    queries = queries.view(8, 8, 128).transpose(0, 1)  # [heads, rows, head_size]
    scores = queries @ keys.mT
    scores[..., :1] = rounded(queries) @ rounded(keys[:, :1]).mT
    is_visible = torch.arange(256) <= torch.arange(248, 256)[:, None]
    weights = (scores * 128**-0.5).masked_fill(~is_visible, -torch.inf).softmax(dim=-1)
    assert ((weights[..., 0] > 0.05) & (weights[..., 0] < 0.95)).any()  # Only such a query shows that key's score.
    assert worst_heads_error(result, (weights @ values).transpose(0, 1)) < 0.02
