"""The ops of hyper-connections, the gated convolution and gates for whole heads."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orbitquant.kernels.recurrent import STATE_ROWS, Gate, GatedConvolve, States
from orbitquant.kernels.streams import Inject, Merge, Recall
from tests.backends import relative_error, run, run_beside_oracle
from tests.kernels.inputs import make_rows


def connections(rows, count, width, cuts=()):
    """Every form of each op, over columns of wider tables. `cuts` divides the rows among several calls."""

    def build(on):
        def normal(*size):
            return torch.randn(size).to(on.device)

        columns = count * width
        residual = normal(rows, width + columns + count**2)
        normalized, logits, recalled = normal(3, rows, columns)
        next_gates = normal(rows, count**2)
        weight, other_weight = normal(2, columns)
        gate_weights = normal(count, columns) / columns**0.5
        ops = []
        for begin, end in pairwise([0, *cuts, rows]):
            own = slice(begin, end)
            hidden, streams, gates = residual[own].split([width, columns, count**2], dim=1)
            common = (streams, count, 1e-6, weight, normalized[own])
            ops += [
                Inject(*common, hidden, starts=True),
                Merge(normalized[own], logits[own], hidden),
                Inject(*common, hidden, gates, gate_weights=gate_weights, next_gates=next_gates[own]),
                Recall(streams, normalized[own], logits[own], hidden, 1e-6, weight, other_weight, recalled[own]),
                Inject(*common),
                Gate(normalized[own], next_gates[own, :count], False, logits[own]),
            ]
        return ops, [residual, normalized, next_gates, recalled, logits]

    return build


@given(st.sampled_from([1, 3, 11]), st.sampled_from([2, 4]), st.sampled_from([16, 48, 1040]))
def test_hyper_connections_match_torch(backend, rows, count, width):
    assert all(relative_error(*pair) < 1e-5 for pair in run_beside_oracle(backend, connections(rows, count, width)))


def test_a_rows_streams_do_not_depend_on_the_other_rows(backend):
    assert all(map(torch.equal, run(backend, connections(11, 4, 48)), run(backend, connections(11, 4, 48, [1, 9]))))


def convolution(sequences, first, taps, dilation, gated, runs):
    """A sequence of None makes its row inactive. `runs` are pairs of some rows and whether they are a prompt."""

    def build(on):
        channels = 144
        positions = [first + sequences[:row].count(each) for row, each in enumerate(sequences)]
        active = [each is not None for each in sequences]
        rows = make_rows(on.device, position=positions, sequence=[each or 0 for each in sequences], active=active)
        table = torch.randn(STATE_ROWS, (taps - 1) * dilation * channels).to(on.device)
        x, in_gates, out_gates, out = torch.randn(4, len(rows), channels).to(on.device)
        weights = torch.randn(taps, channels).to(on.device)
        ops = []
        for own, is_prompt in runs:
            form = dict(in_gates=in_gates[own], out_gates=out_gates[own]) if gated else dict(silu=True, accumulate=True)
            states = States(rows[own], table, is_prompt)
            ops.append(GatedConvolve(states, x[own], weights, out[own], dilation=dilation, **form))
        return ops, [out, table]

    return build


FORMS = st.sampled_from([(7, 1, True), (4, 3, False), (2, 20, False)])


@given(st.lists(st.sampled_from([0, 1, None]), min_size=1, max_size=8).filter(any), st.sampled_from([0, 5]), FORMS)
def test_a_convolutions_step_matches_torch(backend, sequences, first, form):
    pairs = run_beside_oracle(backend, convolution(sequences, first, *form, [(slice(None), False)]))
    assert all(relative_error(*pair) < 1e-5 for pair in pairs)


@pytest.mark.parametrize("form", [(7, 1, True), (4, 3, False), (2, 20, False)])
@pytest.mark.parametrize("first", [0, 5])
def test_a_convolutions_prompt_has_the_bits_of_its_steps(backend, form, first):
    def build(ends, is_prompt):
        runs = [(slice(begin, end), is_prompt) for begin, end in pairwise([0, *ends])]
        return convolution([2] * 45, first, *form, runs)

    steps = run(backend, build(range(1, 46), False))
    assert all(map(torch.equal, run(backend, build([2, 45], True)), steps))
    assert all(relative_error(*pair) < 1e-5 for pair in run_beside_oracle(backend, build([45], True)))
