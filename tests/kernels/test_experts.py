from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orbitquant.kernels.experts import Blend, ExpertMatmul, Route, Routing
from orbitquant.kernels.matmul import Activation, ClampedGate, Matmul
from orbitquant.kernels.matrix import Format
from orbitquant.kernels.op import round_up
from tests.backends import ORACLE, relative_error, run, run_beside_oracle
from tests.kernels.inputs import activations, random_activations, random_weight


def route(logits, chosen, device, among_chosen=True):
    routing = Routing.empty(len(logits), chosen, logits.shape[1], device)
    return Route(logits.to(device), among_chosen, (torch.rand(logits.shape[1]) + 0.5).to(device), routing)


def like_gpt_oss(op):
    """The same ExpertMatmul with biases, and with a clamped gate if it has any."""
    bias = torch.randn(16 * op.weight.tiles).to(op.out.device)
    return replace(op, bias=bias, activation=Activation.NONE, clamp=ClampedGate(1.3, 1.702) if op.gated else None)


@given(
    st.sampled_from([1, 3, 8, 41]),
    st.sampled_from([(1, 1), (6, 2), (33, 32), (128, 8), (1024, 10)]),
    st.booleans(),
    st.sampled_from([2, 1000]),
)
def test_routing_matches_torch_ties_included(backend, rows, sizes, among_chosen, levels):
    def build(on):
        op = route(torch.randint(levels, (rows, sizes[0])) * 4 / levels, sizes[1], on.device, among_chosen)
        return [op], [op.routing.choices, op.routing.slots, op.routing.groups, op.routing.weights]

    *integers, weights = run_beside_oracle(backend, build)
    assert all(torch.equal(*pair) for pair in integers) and relative_error(*weights) < 1e-6


def test_nan_logits_give_real_experts_and_nan_weights(backend):
    def build(on):
        op = route(torch.tensor([[1, torch.nan, 2, torch.nan], [1, 4, 2, 3]]), 3, on.device)
        return [op], [op.routing.choices, op.routing.weights]

    choices, weights = run(backend, build)
    assert choices.tolist() == [[1, 3, 2], [1, 3, 2]] and weights[0].isnan().all() and weights[1].isfinite().all()


@pytest.mark.parametrize("format", Format)
@given(
    rows=st.sampled_from([1, 5, 27]),
    shape=st.sampled_from([(8, 64), (40, 72), (50, 640)]),
    gated=st.booleans(),
    per_slot=st.booleans(),
    as_in_gpt_oss=st.booleans(),
)
def test_each_slot_gets_its_own_experts_product(backend, format, rows, shape, gated, per_slot, as_in_gpt_oss):
    outputs, width = shape
    if format is Format.MXFP4:
        width = round_up(width, 32)
    experts = 5
    chosen = 2
    padded = 2 * round_up(outputs, 8) if gated else round_up(outputs, 16)

    def build(on):
        routed = route(torch.randn(rows, experts), chosen, on.device)
        x = random_activations(format, rows * chosen if per_slot else rows, width, on.device)
        weight = on.matrix(random_weight(format, experts * padded, width))
        out = x.scales.new_zeros(rows * chosen, outputs)
        op = ExpertMatmul(x, weight, routed.routing, out, Activation.SILU, gated)
        return [routed, like_gpt_oss(op) if as_in_gpt_oss else op], [out]

    assert relative_error(*run_beside_oracle(backend, build)[0]) < 1e-5


@pytest.mark.parametrize("format", [Format.CODEBOOK4, Format.CODEBOOK5, Format.TRELLIS4, Format.TRELLIS3, Format.INT8])
def test_an_expert_gives_the_bits_of_a_dense_product(backend, format):
    def build(on):
        routed = route(torch.eye(3)[[2]], 1, on.device)
        x = random_activations(format, 1, 200, on.device)
        weight = on.matrix(random_weight(format, 96, 200))
        out, dense = x.scales.new_zeros(2, 1, 32)
        own = Matmul(x, weight.row_range(64, 96), dense)
        return [routed, ExpertMatmul(x, weight, routed.routing, out), own], [out, dense]

    assert torch.equal(*run(backend, build))


def test_a_clamped_gate_bounds_infinities_and_keeps_nan(backend):
    gates = torch.tensor([torch.nan, 1, torch.inf, 9, -9, 1, 1, 0])
    ups = torch.tensor([1, torch.nan, 1, 9, -9, torch.inf, -torch.inf, 0])

    def build(on):
        routed = route(torch.ones(1, 1), 1, on.device)
        x = activations(torch.zeros(1, 64, dtype=torch.int8), torch.ones(1), on.device)
        weight = on.matrix(random_weight(Format.INT8, 16, 64))
        out = x.scales.new_zeros(1, 8)
        bias = torch.cat([gates, ups]).to(on.device)
        op = ExpertMatmul(x, weight, routed.routing, out, gated=True, bias=bias, clamp=ClampedGate(7.0, 1.702))
        return [routed, op], [out]

    [(result, expected)] = run_beside_oracle(backend, build)
    assert result[0].isnan().tolist() == [True] * 2 + [False] * 6
    torch.testing.assert_close(result, expected, rtol=1e-5, atol=0, equal_nan=True)


@given(st.sampled_from([1, 11]), st.sampled_from([1, 3, 10]), st.booleans(), st.booleans())
def test_blending_matches_torch(backend, rows, chosen, accumulate, shares):
    def build(on):
        routed = route(torch.randn(rows, 12), chosen, on.device)
        x, out, shared = (torch.randn(count, 131).to(on.device) for count in (rows * chosen, rows, rows))
        optional = (shared, routed.logits[:, -1:]) if shares else ()
        return [routed, Blend(x, routed.routing, out, accumulate, *optional)], [out]

    assert relative_error(*run_beside_oracle(backend, build)[0]) < 1e-6


@pytest.mark.parametrize("gated", [False, True])
def test_the_torch_ops_of_a_captured_step_apply_biases_group_scales_and_the_clamp(gated):
    routed = route(torch.randn(3, 4), 2, "cpu")
    x = random_activations(Format.MXFP4, 3, 96, "cpu")
    weight = ORACLE.matrix(random_weight(Format.MXFP4, 4 * 32, 96))
    op = like_gpt_oss(ExpertMatmul(x, weight, routed.routing, torch.empty(6, 16 if gated else 30), gated=gated))
    captured = replace(op, out=op.out.clone())
    ORACLE.record([routed, op])()
    captured._multiply_without_waiting(slots_per_input=2)
    assert relative_error(captured.out, op.out) < 1e-6
