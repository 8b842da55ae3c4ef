from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.kernels.op import ROW
from orbitquant.kernels.recurrent import CONVOLUTION_TAPS, STATE_ROWS, Convolve, Delay, Gate, Recur, States
from tests.backends import ORACLE, relative_error, run, run_beside_oracle

# Heads, key heads, the size of a key and that of a value.
SHAPES = st.sampled_from([(1, 1, 16, 16), (6, 2, 48, 32), (2, 1, 128, 16), (2, 2, 256, 16)])


def mixer(places, shape, delta_rule, runs):
    """`places` has a (sequence, position) for each row, or None if it is inactive. `runs` cuts them into calls."""
    heads, key_heads, key_size, value_size = shape
    key_width = key_heads * key_size
    width = heads * value_size
    channels = 2 * key_width + width
    records = ROW.zeros(len(places))
    for record, place in zip(records, places, strict=True):
        record["sequence"], record["position"], record["active"] = (*place, 1) if place else (99, -5, 0)

    def build(on):
        def normal(*size):
            return torch.randn(size).to(on.device)

        sizes = ((CONVOLUTION_TAPS - 1) * channels, width * key_size, width)
        rows = ROW.tensor(records).to(on.device)
        table = normal(STATE_ROWS, sum(sizes))
        x, convolved = normal(2, len(rows), channels)
        read, gated, out = normal(3, len(rows), width)
        taps = normal(CONVOLUTION_TAPS, channels)
        bias = normal(channels)
        steps, strengths = normal(2, len(rows), heads)
        constants = (normal(heads), normal(heads).abs() / 8, normal(heads), key_size)
        order = torch.randperm(STATE_ROWS).int().to(on.device)
        ops = []
        for own, is_prompt in runs:
            earlier, matrices, latest = (
                States(rows[own], part, is_prompt, order) for part in table.split(sizes, dim=1)
            )
            parts = convolved[own].split([key_width, key_width, width], dim=1)
            ops += [
                Convolve(earlier, x[own], taps, bias, convolved[own]),
                Recur(matrices, *parts, steps[own], strengths[own] if delta_rule else None, *constants, read[own]),
                Gate(read[own], x[own, :width], delta_rule, gated[own]),
                Delay(latest, gated[own], out[own]),
            ]
        return ops, [gated, table, out, order]

    return build


@given(st.lists(st.sampled_from([0, 1, 7, None]), min_size=1, max_size=8).filter(any), SHAPES, st.booleans())
def test_a_step_matches_torch(backend, sequences, shape, delta_rule):
    places = [
        None if each is None else (each, each + sequences[:row].count(each)) for row, each in enumerate(sequences)
    ]
    pairs = run_beside_oracle(backend, mixer(places, shape, delta_rule, [(slice(None), False)]))
    assert all(relative_error(*pair) < 1e-5 for pair in pairs)


@given(st.sampled_from([1, 2, 70]), st.sampled_from([0, 9]), SHAPES, st.booleans())
def test_a_prompt_matches_torch(backend, count, first, shape, delta_rule):
    places = [(3, first + row) for row in range(count)]
    pairs = run_beside_oracle(backend, mixer(places, shape, delta_rule, [(slice(None), True)]))
    assert all(torch.equal(*pair) or relative_error(*pair) < 1e-5 for pair in pairs)  # The first delay gives zeros.


@pytest.mark.parametrize("delta_rule", [False, True])
def test_a_prompt_single_steps_and_draft_rows_have_the_same_bits(backend, delta_rule):
    def results(runs):
        return run(backend, mixer([(2, row) for row in range(6)], (4, 2, 32, 16), delta_rule, runs))

    prompt = results([(slice(None), True)])
    drafted = results([(slice(None), False)])
    steps = results([(slice(row, row + 1), False) for row in range(6)])
    assert torch.equal(prompt[0], steps[0]) and torch.equal(prompt[0], drafted[0])
    assert torch.equal(prompt[2], steps[2]) and torch.equal(prompt[2], drafted[2])
    assert torch.equal(prompt[2][1:], prompt[0][:-1]) and not prompt[2][0].any()
    own, spare = prompt[3][[2, MAX_DECODE_ROWS + 5]]
    assert torch.equal(prompt[1][own], steps[1][own]) and torch.equal(prompt[1][own], drafted[1][spare])


@pytest.mark.parametrize(("delta_rule", "key_size"), [(False, 48), (True, 128), (True, 256)])
def test_the_cuts_between_a_prompts_chunks_change_no_bit(backend, delta_rule, key_size):
    def results(ends, is_prompt):
        runs = [(slice(begin, end), is_prompt) for begin, end in pairwise([0, *ends])]
        return run(backend, mixer([(2, row) for row in range(37)], (2, 1, key_size, 16), delta_rule, runs))

    steps = results(range(1, 38), False)
    for ends in ([37], [2, 18, 20, 37]):
        assert all(map(torch.equal, results(ends, True), steps))


@pytest.mark.parametrize("delta_rule", [False, True])
def test_in_torch_too_a_nan_reaches_no_earlier_row(delta_rule):
    build = mixer([(0, position) for position in range(20)], (2, 1, 16, 16), delta_rule, [(slice(None), True)])

    def with_nan(backend):
        ops, outputs = build(backend)
        ops[0].x[12] = torch.nan
        return ops, outputs

    clean, *_ = run(ORACLE, build)
    result, *_ = run(ORACLE, with_nan)
    assert torch.equal(result[:12], clean[:12]) and result[12:].isnan().all()
