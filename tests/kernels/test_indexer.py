from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from orbitquant.kernels.attention import Attention, PromptAttention
from orbitquant.kernels.cache import PAGE_POSITIONS, Cache, count_pages
from orbitquant.kernels.index_cache import IndexCache, keys_by_block
from orbitquant.kernels.indexer import ChooseBlocks, IndexAppend
from orbitquant.kernels.kv_append import KvAppend
from orbitquant.kernels.op import ROW
from tests.backends import ORACLE, relative_error, run, run_beside_oracle
from tests.kernels.inputs import make_rows, random_rope
from tests.kernels.test_attention import CACHE_TYPES, on_portable_kernels

PAIRS = 4
SEQUENCES = 2


def poisoned_cache(positions, dtype, device, *, head_size=16, index_size=16, heads=1):
    """Two sequences in shuffled pages. Every number is NaN, and every level -128."""
    pages = SEQUENCES * count_pages(positions)
    table = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).int().view(SEQUENCES, -1)
    cache = replace(
        Cache.empty((pages, heads, PAGE_POSITIONS, head_size), dtype, device),
        page_table=table.to(device),
        index=IndexCache.empty(pages, PAGE_POSITIONS, index_size, PAIRS, dtype, device),
    )
    for tensor in cache.tensors():
        tensor.fill_(torch.nan if tensor.is_floating_point() else -128)
    return cache


def ragged_rows(lengths, device):
    """A row of length 0 is inactive, and points nowhere."""
    return make_rows(
        device,
        position=[length - 1 if length else 1 << 30 for length in lengths],
        sequence=[row % SEQUENCES if length else -5 for row, length in enumerate(lengths)],
        active=[length > 0 for length in lengths],
    )


def choice(lengths, most_chosen, heads=4, size=32, *, kinds=0, spoil=None):
    """With `kinds`, there are only so many different keys, so most scores are ties. `spoil` may change the op."""

    def build(backend):
        device = backend.device
        cache = poisoned_cache(max(lengths), torch.int8, device, index_size=size)
        stored = keys_by_block(cache.index.keys)
        count = cache.index.scales.numel()
        kind = torch.randint(kinds, (count,)) if kinds else torch.arange(count)
        stored.copy_(torch.randint(-127, 128, (count + kinds, size))[kind].view(stored.shape))
        cache.index.scales.copy_((torch.rand(count + kinds) + 0.5)[kind].view(-1, stored.shape[2]))
        # Signs have a mean square of exactly 1, so torch's norm, which adds in another order, has the kernels' bits.
        queries = torch.randn(len(lengths), heads * size).sign().to(device)
        chosen = torch.full((len(lengths), most_chosen + 1), -1, dtype=torch.int32, device=device)
        marks = torch.zeros(len(lengths), 2, device=device)
        rope = random_rope(max(lengths), PAIRS, device)
        norm = torch.randn(size).to(device)
        op = ChooseBlocks(ragged_rows(lengths, device), cache, rope, norm, 0.0, queries, chosen, marks)
        if spoil:
            spoil(op)
        return [op], [chosen, marks]

    return build


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(1, 1500), min_size=1, max_size=4),
    most_chosen=st.sampled_from([1, 3, 40]),
    heads=st.sampled_from([1, 4, 5, 16]),
    size=st.sampled_from([16, 48, 128, 256, 512]),
    kinds=st.sampled_from([0, 1, 6]),
)
def test_the_choice_equals_the_reference(backend, lengths, most_chosen, heads, size, kinds):
    build = choice([*lengths, 0], most_chosen, heads, size, kinds=kinds)
    (result, expected), (marks, _) = run_beside_oracle(backend, build)
    assert torch.equal(result, expected)
    assert not result[-1].any() and not marks.any()


@pytest.mark.parametrize("kinds", [0, 9])
def test_a_choice_among_thousands_equals_the_reference(backend, kinds):
    (result, expected), _ = run_beside_oracle(backend, choice([9001], 512, kinds=kinds))
    assert torch.equal(result, expected)


def test_of_equal_blocks_the_earliest_are_chosen_and_an_unfinished_one_always(backend):
    chosen, _ = run(backend, choice([2, 12, 15, 16, 402], 3, kinds=1))
    assert chosen.tolist() == [[0, 0, 0, 0], [0, 1, 2, 0], [0, 1, 2, 3], [0, 1, 2, 0], [0, 1, 2, 100]]


def test_a_score_that_is_not_finite_marks_just_the_rows_that_have_it(backend):
    def spoil(op):
        op.cache.index.scales[op.cache.page_table[0, 0], 20] = torch.nan
        op.queries[3, 40] = torch.nan

    for each in (backend, ORACLE):
        chosen, marks = run(each, choice([84, 84, 83, 84], 3, spoil=spoil))
        assert marks[:, 0].isnan().tolist() == [True, False, False, True]
        assert chosen.min() >= 0 and chosen.max() <= 20


def attention(dtype, lengths, most_chosen, head_size=32, group=3, *, first_key=0, has_sinks=False):
    """Attention over random blocks. Whatever no row sees is NaN."""

    def build(backend):
        device = backend.device
        cache = poisoned_cache(max(lengths), dtype, device, head_size=head_size, heads=2)
        chosen = torch.zeros(len(lengths), most_chosen + 1, dtype=torch.int32)
        for row, length in enumerate(lengths):
            blocks = sorted(torch.randperm(length // 4)[:most_chosen].tolist()) + [length // 4] * (length % 4 > 0)
            chosen[row, : len(blocks)] = torch.tensor(blocks, dtype=torch.int32)
            positions = torch.tensor(positions_of(blocks, length, first_key), dtype=torch.int64, device=device)
            keys, values = torch.randn(2, len(positions), 2, head_size).to(device)
            if length:
                sequences = torch.full_like(positions, row % SEQUENCES)
                cache.store(sequences, positions, keys, values, torch.tensor(True, device=device))
        queries, out = (2 * torch.randn(2, len(lengths), 2 * group * head_size)).to(device)
        arguments = (ragged_rows(lengths, device), queries, cache, random_rope(1, 0, device), head_size**-0.5, out)
        sinks = torch.randn(2 * group).to(device) if has_sinks else None
        return [Attention(*arguments, first_key=first_key, sinks=sinks, chosen=chosen.to(device))], [out]

    return build


def positions_of(blocks, length, first_key):
    within = (position for block in blocks for position in range(4 * block, 4 * block + 4))
    return [position for position in within if min(first_key, length - 1) <= position < length]


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(1, 900), min_size=1, max_size=3),
    most_chosen=st.sampled_from([1, 15, 16, 128, 140]),
    head_size=st.sampled_from([16, 80, 128, 256, 512]),
    group=st.sampled_from([1, 3, 8, 12, 18]),
    first_key=st.sampled_from([0, 1]),
    has_sinks=st.booleans(),
)
@pytest.mark.parametrize("dtype", CACHE_TYPES)
def test_attention_over_chosen_blocks_equals_the_reference(
    backend, dtype, lengths, most_chosen, head_size, group, first_key, has_sinks
):
    build = attention(dtype, [*lengths, 0], most_chosen, head_size, group, first_key=first_key, has_sinks=has_sinks)
    [(result, expected)] = run_beside_oracle(backend, build)
    assert relative_error(result, expected) <= (0 if dtype == torch.int8 else 1e-5)
    assert not result[-1].any()


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.int8, 0.02)])
@pytest.mark.parametrize("length, first_key", [(303, 0), (70, 1)])
def test_the_reference_attends_to_just_the_chosen_positions(dtype, tolerance, length, first_key):
    [op], [out] = attention(dtype, [length], 20, first_key=first_key)(ORACLE)
    op.reference()
    positions = positions_of(op.chosen[0].unique().tolist(), length, first_key)
    keys, values = (part[0, :, positions] for part in op.cache.read(slice(0, 1), 0, length))
    expected = (op.queries.view(2, 3, -1) @ keys.mT * op.scale).softmax(dim=-1) @ values
    assert relative_error(out.view(2, 3, -1), expected) < tolerance


@dataclass
class Layer:
    """All the ops of an indexed layer, over two sequences that have the same tokens."""

    dtype: torch.dtype
    length: int
    most_chosen: int = 5
    index_size: int = 32

    def in_launches(self, launches, *, as_prompts=False):
        """A launch is a list of (sequence, position). A negative position is a wrong draft token at its opposite."""

        def build(backend):
            device = backend.device
            cache = poisoned_cache(self.length + 8, self.dtype, device, index_size=self.index_size)
            rope = random_rope(self.length + 8, PAIRS, device)
            widths = [64, self.index_size, 3 * self.index_size]
            inputs = torch.randn(2 * self.length + 16, sum(widths)).to(device)
            norm = torch.randn(self.index_size).to(device)
            ops, outputs, lists = [], [], []
            for launch in launches:
                sequences, positions = zip(*launch, strict=True)
                rows = make_rows(device, sequence=sequences, position=[abs(each) for each in positions])
                qkv, index_keys, index_queries = inputs[list(positions)].split(widths, dim=1)
                queries, out = torch.empty(2, len(rows), 32, device=device)
                chosen = rows.new_empty(len(rows), self.most_chosen + 1)
                indexer = (rows, cache, rope, norm, 1e-6)
                arguments = (rows, queries, cache, rope, 0.25, out)
                place = dict(sequence=sequences[0], first_position=positions[0], rope_offset=0)
                ops += [
                    KvAppend(rows, qkv, rope, cache, queries),
                    IndexAppend(*indexer, index_keys),
                    ChooseBlocks(*indexer, index_queries, chosen, queries, positions[-1] + 1 if as_prompts else None),
                    PromptAttention(*arguments, chosen=chosen, **place)
                    if as_prompts
                    else Attention(*arguments, chosen=chosen),
                ]
                own = [row for row, (sequence, position) in enumerate(launch) if sequence == 1 and position >= 0]
                outputs += [out[row] for row in own]
                lists += [chosen[row] for row in own]
            return ops, [*outputs, *lists]

        return build

    def in_chunks(self, size):
        starts = range(0, self.length, size)
        chunks = [[(1, position) for position in range(start, min(start + size, self.length))] for start in starts]
        return self.in_launches(chunks, as_prompts=True)

    def in_steps(self, accepted):
        """Each step has so many right tokens and then wrong ones, in turn with the other sequence's."""
        steps = []
        for start in range(0, self.length, accepted):
            end = min(start + accepted, self.length)
            positions = [*range(start, end), *(-each for each in range(end, start + 4))]
            steps.append([(sequence, position) for position in positions for sequence in range(SEQUENCES)])
        return self.in_launches(steps)


def are_equal(results, others):
    return all(torch.equal(*pair) for pair in zip(results, others, strict=True))


@pytest.mark.parametrize("dtype", CACHE_TYPES)
def test_chunks_steps_drafts_and_neighbours_change_no_bit(backend, dtype):
    layer = Layer(dtype, 38)
    whole = run(backend, layer.in_chunks(38))
    assert are_equal(whole, run(backend, layer.in_chunks(7)))
    assert are_equal(whole, run(backend, layer.in_steps(3)))
    assert whole[-1].tolist() != list(range(6))


@pytest.mark.parametrize("length, index_size", [(270, 16), (33, 256), (33, 80)])
def test_every_native_back_end_gives_the_same_bits_from_the_projection_on(backend, length, index_size):
    build = Layer(torch.int8, length, index_size=index_size).in_chunks(length)
    assert are_equal(run(backend, build), on_portable_kernels(build))


@pytest.mark.parametrize("dtype", [*CACHE_TYPES, torch.float32])
def test_in_torch_too_a_prompt_chooses_as_its_steps_do(dtype):
    layer = Layer(dtype, 38)
    in_chunks, in_steps = run(ORACLE, layer.in_chunks(11)), run(ORACLE, layer.in_steps(3))
    assert are_equal(in_chunks[38:], in_steps[38:])
    assert relative_error(torch.stack(in_chunks[:38]), torch.stack(in_steps[:38])) < 1e-5


@pytest.mark.parametrize("size", [16, 80, 256])
def test_an_append_equals_the_reference_and_writes_only_what_its_positions_own(backend, size):
    length = 134

    def build(backend):
        device = backend.device
        cache = poisoned_cache(length, torch.int8, device, index_size=size)
        rows = make_rows(device, position=range(length + 3), sequence=1, rope_offset=2)
        ROW.field(rows, "active")[length:] = 0
        arguments = (cache, random_rope(length + 2, PAIRS, device), torch.randn(size).to(device), 1e-6)
        parts = zip(rows.split(67), torch.randn(len(rows), size).to(device).split(67), strict=True)
        ops = [IndexAppend(some, *arguments, keys) for some, keys in parts]
        return ops, [cache.page_table, *cache.index.tensors()]

    ([_, pages], _), *pairs = run_beside_oracle(backend, build)
    owners = IndexCache.empty(1, PAGE_POSITIONS, size, PAIRS, torch.int8, "cpu").element_positions()
    for (result, expected), positions in zip(pairs, owners, strict=True):
        should_be_written = torch.zeros(result.shape, dtype=torch.bool)
        should_be_written[pages] = torch.cat([positions, positions + PAGE_POSITIONS]) < length
        assert torch.equal(~result.isnan() & (result != -128), should_be_written)
        assert relative_error(result[should_be_written], expected[should_be_written]) < 1e-3


def test_attention_refuses_a_choice_that_it_cannot_honour():
    [op], _ = attention(torch.int8, [9], 1)(ORACLE)
    for change in (dict(chosen=None), dict(window=4), dict(cache=replace(op.cache, index=None))):
        with pytest.raises(ValueError, match="chosen blocks"):
            replace(op, **change)


@pytest.mark.parametrize("most_chosen", [2, 9])
def test_a_prompt_under_a_mask_equals_one_that_gathers_with_its_nans(monkeypatch, most_chosen):
    def build(backend):
        ops, outputs = Layer(torch.float32, 70, most_chosen).in_chunks(41)(backend)
        ops[0].qkv[21, -1] = torch.nan  # A value.
        ops[6].queries[5, 0] = torch.nan  # An indexer's query.
        return ops, outputs[:70]

    monkeypatch.setattr("orbitquant.kernels.sdpa.MASKED_ROWS", 16)
    masked = torch.stack(run(ORACLE, build))
    monkeypatch.setattr("orbitquant.kernels.attention.MOST_MASKED_BUDGETS", 0)
    gathered = torch.stack(run(ORACLE, build))
    is_spoilt = gathered.isnan().any(dim=1)
    assert torch.equal(masked.isnan().any(dim=1), is_spoilt) and is_spoilt[46] and not is_spoilt[22:].all()
    assert relative_error(masked[~is_spoilt], gathered[~is_spoilt]) < 1e-5
