"""What the three CUDA attention kernels promise of one another."""

from dataclasses import replace

import pytest
import torch

from orbitquant.kernels.attention import Attention, AttentionLayout
from orbitquant.kernels.cache import Cache
from orbitquant.kernels.kv_append import KvAppend
from tests.backends import ORACLE, relative_error, run
from tests.kernels.inputs import make_rows, random_rope
from tests.kernels.test_attention import CACHE_TYPES, attend

SUBWARP_TOLERANCE = 0.01

# Head size, group, lengths and options, chosen to meet every edge of pieces, batches of heads and chunks.
SHAPES = [
    (16, 2, [1, 300], {}),
    (32, 1, [256, 257], {"biased": True}),
    (64, 4, [600, 0], {}),
    (80, 3, [129, 5], {"biased": True}),
    (128, 2, [640], {"window": 300}),
    (256, 7, [140], {}),
    (512, 2, [131], {"biased": True, "window": 130}),
]


def in_layout(layout, build):
    def build_in_layout(backend):
        [op], outputs = build(backend)
        return [replace(op, layout=layout)], outputs

    return build_in_layout


@pytest.mark.parametrize("dtype", CACHE_TYPES)
@pytest.mark.parametrize(("head_size", "group", "lengths", "options"), SHAPES)
def test_ordered_has_the_bits_of_plain(kernels, dtype, head_size, group, lengths, options):
    build = attend(dtype, lengths, head_size, group, paged=True, **options)
    [ordered], [plain] = (run(kernels, in_layout(AttentionLayout[name], build)) for name in ("ORDERED", "PLAIN"))
    assert torch.equal(ordered.view(torch.int32), plain.view(torch.int32))
    assert relative_error(plain, run(ORACLE, build)[0]) < 1e-5


@pytest.mark.parametrize("length", [9001, 33900])
def test_long_contexts_in_longer_and_then_more_chunks(kernels, length):
    build = attend(torch.int8, [length], 32, 1, capacity=34000, paged=True)
    [ordered], [plain] = (run(kernels, in_layout(AttentionLayout[name], build)) for name in ("ORDERED", "PLAIN"))
    assert torch.equal(ordered, plain)
    assert relative_error(ordered, run(ORACLE, build)[0]) < 1e-5


@pytest.mark.parametrize(("head_size", "group", "lengths", "options"), SHAPES)
def test_subwarp_is_within_its_tolerance(kernels, head_size, group, lengths, options):
    build = attend(torch.int8, lengths, head_size, group, paged=True, **options)
    [result], [expected] = run(kernels, in_layout(AttentionLayout.SUBWARP, build)), run(ORACLE, build)
    assert 1e-5 < relative_error(result, expected) < SUBWARP_TOLERANCE


def test_subwarp_refuses_a_bf16_cache(kernels):
    with pytest.raises(ValueError, match="needs an INT8 cache"):
        run(kernels, in_layout(AttentionLayout.SUBWARP, attend(torch.bfloat16, [5])))


@pytest.mark.parametrize("layout", AttentionLayout)
def test_offsets_past_32_bits(kernels, layout):
    """Pages of the cache that nothing touches cost no memory on a CPU."""
    device, sequences, capacity = kernels.device, 1025, 4096
    cache = Cache.empty((sequences, 1, capacity, 512), torch.int8, device)
    assert cache.keys[:-1].numel() == 2**31
    for tensor in cache.tensors():
        tensor[0] = 3
    qkv, (queries, out) = torch.randn(1, 3 * 512).to(device), torch.empty(2, 1, 512, device=device)
    rows, rope = make_rows(device, position=[capacity - 1], sequence=sequences - 1), random_rope(capacity, 0, device)
    append = KvAppend(rows, qkv, rope, cache, queries)
    kernels.record([append, Attention(rows, queries, cache, rope, 0.1, out, window=1, layout=layout)])()
    assert relative_error(out, qkv[:, 1024:]) < 0.02
    assert relative_error(cache.keys[-1, 0, -1] * cache.key_scales[-1, 0, -1], qkv[0, 512:1024]) < 0.02
    assert all((tensor[0] == 3).all() for tensor in cache.tensors())
