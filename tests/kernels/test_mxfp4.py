"""MXFP4 experts: their inputs' group scales, and the order of their sums. test_experts.py has their epilogues."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orbitquant.kernels.experts import ExpertMatmul
from orbitquant.kernels.matmul import Matmul
from orbitquant.kernels.matrix import Format
from orbitquant.kernels.rms_quant import Activations, Mixing, Norm, RmsQuant
from orbitquant.method.rotation import Rotation
from orbitquant.method.weights import Weight
from tests.backends import ORACLE, relative_error, run, run_beside_oracle
from tests.kernels.inputs import random_activations, random_weight
from tests.kernels.test_experts import route

LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


def quantization(x, device, norm=Norm.NONE, *, grouped=True):
    rows, width = x.shape
    out = Activations.empty(rows, width, torch.int8, device)
    out.values.fill_(99)
    if grouped:
        out = replace(out, group_scales=torch.full((rows, out.values.shape[1] // 32), torch.nan, device=device))
    return RmsQuant(x.to(device), norm, 1e-5, Mixing.of(Rotation.identity(width), torch.ones(width), None, device), out)


@given(rows=st.integers(1, 11), width=st.sampled_from([32, 96, 192, 2880]), norm=st.sampled_from([Norm.NONE, Norm.RMS]))
def test_each_32_inputs_get_the_references_levels_and_scale(backend, rows, width, norm):
    def build(on):
        x = torch.randn(rows, width)
        x[0, 3] = 3000
        x[-1, -32:] = 0
        op = quantization(x, on.device, norm)
        return [op], [op.out.values, op.out.group_scales, op.out.scales]

    values, group_scales, scales = run_beside_oracle(backend, build)
    assert torch.equal(*values) and torch.equal(*group_scales)
    torch.testing.assert_close(*scales, rtol=1e-5, atol=0)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_input_reaches_the_results_of_its_own_row_only(backend, poison):
    def build(on):
        x = torch.randn(2, 128)
        x[1, 77] = poison
        quantized = quantization(x, on.device)
        routed = route(torch.ones(2, 1), 1, on.device)
        out = torch.zeros(2, 16, device=on.device)
        weight = on.matrix(random_weight(Format.MXFP4, 16, 128))
        return [routed, quantized, ExpertMatmul(quantized.out, weight, routed.routing, out)], [out]

    [out] = run(backend, build)
    assert out[0].isfinite().all() and not out[1].isfinite().any()


def sums_in_order(x, weight):
    """The products as csrc/ops/products.h states them. A group's term has 40 bits, and so is exact in a long double."""
    codes = weight.data.numpy()
    levels = LEVELS[np.stack([codes & 15, codes >> 4], axis=2).reshape(weight.rows, -1, 32)]
    values = x.values[:, : x.columns].numpy().reshape(x.rows, -1, 32).astype(int)
    exponents = weight.scales.numpy().astype(int)
    powers = np.where(exponents, 2.0 ** (exponents - 127), 0).astype(np.float32)
    totals = np.zeros((x.rows, weight.rows), np.float32)
    for group in range(levels.shape[1]):
        factors = x.group_scales.numpy()[:, group, None] * powers[:, group]
        totals = ((values[:, group] @ levels[:, group].T).astype(np.longdouble) * factors + totals).astype(np.float32)
    return torch.from_numpy(totals) * (x.scales[:, None] / 2)


@given(
    rows=st.sampled_from([1, 2, 3, 4, 5, 8, 21]),
    width=st.sampled_from([32, 96, 576, 2880]),
    loud_share=st.sampled_from([0, 0.5, 1]),
)
def test_every_back_end_adds_the_groups_in_their_order(backend, rows, width, loud_share):
    """So no bit depends on the back end, the threads or the number of rows. Loud inputs meet the largest codes."""
    torch.manual_seed(rows)
    weight = random_weight(Format.MXFP4, 96, width)
    weight.data[48:50] = torch.tensor([[0x77], [0xFF]], dtype=torch.uint8)
    weight.scales[50:53, 0] = torch.tensor([0, 90, 150], dtype=torch.uint8)
    x = random_activations(Format.MXFP4, rows, width, "cpu")
    x.values[:, :width].masked_fill_(torch.rand(rows, width) < loud_share, 127)

    def build(on):
        routed = route(torch.tensor([[0.0, 1.0]]).repeat(rows, 1), 1, on.device)
        own = Activations(x.values.to(on.device), x.scales.to(on.device), width, x.group_scales.to(on.device))
        out = torch.zeros(rows, 48, device=on.device)
        return [routed, ExpertMatmul(own, on.matrix(weight), routed.routing, out)], [out]

    assert torch.equal(run(backend, build)[0], sums_in_order(x, weight.select(slice(48, 96))))


def test_group_scales_keep_outliers_from_coarsening_the_other_inputs():
    torch.manual_seed(0)
    x = torch.randn(16, 2880)
    outliers = [5, 700, 1500, 2879]
    x[:, outliers] *= 100
    weights = torch.randn(64, 2880)
    weights[:, outliers] /= 100  # Such channels carry no more of the signal than the others.
    errors = []
    for grouped in (True, False):
        op = quantization(x, ORACLE.device, grouped=grouped)
        op.reference()
        errors.append(relative_error(op.out.dequantize() @ weights.T, x @ weights.T))
    assert errors[0] < 0.05 and errors[0] < errors[1] / 5


def test_rows_without_group_scales_never_reach_the_kernel(backend):
    weight = backend.matrix(Weight.mxfp4(torch.zeros(16, 32, dtype=torch.uint8), torch.ones(16, 2, dtype=torch.uint8)))
    x = random_activations(Format.INT8, 1, 64, backend.device)
    with pytest.raises(ValueError, match="group scales"):
        Matmul(x, weight, torch.empty(1, 16, device=backend.device))
