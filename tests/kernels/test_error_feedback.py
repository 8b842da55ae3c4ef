from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orbitquant.method.codebook import Codebook
from orbitquant.method.rotation import Rotation
from orbitquant.method.rounding import round_to_codebook
from orbitquant.method.trellis import TRELLISES
from orbitquant.method.weights import Basis
from orbitquant.runtime.quantize.error_feedback import Feedback, _hessians, round_to_trellis, round_with_feedback
from tests.backends import ORACLE, relative_error

FEEDBACK = Feedback(pull=0.01, group_columns=96, scale_factors=(1.0, 1.1))


def problem(rows, width, bits):
    """A matrix, strongly correlated inputs, a basis and a codebook."""
    torch.manual_seed(0)
    inputs = torch.randn(400, width) @ (torch.randn(width, width) * torch.logspace(0, -2, width)[:, None])
    basis = Basis(Rotation.draw(width), torch.rand(width) + 0.5)
    return torch.randn(rows, width), inputs, basis, Codebook.solve(width, bits).on_small_levels(width)


def fed_back(backend, matrix, inputs, basis, codebook, feedback=FEEDBACK):
    rounded = matrix.to(backend.device, copy=True)
    inputs = inputs.to(backend.device)
    weight = round_with_feedback(rounded, inputs, inputs.square().sum(dim=0), basis, codebook, feedback, backend)
    return weight.to(torch.device("cpu")), rounded.cpu()


@cache  # All back ends are held to the same results of the oracle.
def rounded_case(backend, code, rows, width, group):
    bits = int(code[-1])
    matrix, inputs, basis, codebook = problem(rows, width, bits)
    codebook = TRELLISES[bits] if code.startswith("trellis") else codebook
    return fed_back(backend, matrix, inputs, basis, codebook, Feedback(0.1, group, (0.97, 1.04, 1.12)))


@pytest.mark.parametrize("code", ["codebook4", "codebook5", "trellis4", "trellis3"])
@pytest.mark.parametrize(("rows", "width", "group"), [(70, 96, 96), (33, 100, 40), (3, 7, 7), (9, 256, 128)])
def test_error_feedback_matches_its_reference(backend, code, rows, width, group):
    weight, rounded = rounded_case(backend, code, rows, width, group)
    expected, _ = rounded_case(ORACLE, code, rows, width, group)
    # A value that lies on a boundary may fall either way, and then changes the rest of its row.
    same = (weight.codes() == expected.codes()).all(dim=1) & (weight.scales == expected.scales)
    assert same.float().mean() > 0.85
    assert relative_error(rounded, weight.basis.original_weights(weight.dequantize())) < 1e-6


@pytest.mark.parametrize("bits", [4, 5])
def test_error_feedback_beats_nearest_rounding_on_correlated_inputs(backend, bits):
    matrix, inputs, basis, codebook = case = problem(48, 96, bits)
    nearest = basis.original_weights(round_to_codebook(matrix, basis, codebook).dequantize())
    errors = [relative_error(inputs @ each.T, inputs @ matrix.T) for each in (fed_back(backend, *case)[1], nearest)]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("bits", [3, 4])
def test_a_trellis_leaves_less_squared_error_than_the_best_codebook(backend, bits):
    matrix, inputs, basis, _ = problem(32, 512, bits)
    codebook = Codebook.solve(512, bits)
    searched = round_to_trellis(matrix.to(backend.device), basis, TRELLISES[bits], backend).to("cpu")
    plain = [
        relative_error(weight.dequantize(), basis.weights(matrix)) ** 2
        for weight in (searched, round_to_codebook(matrix, basis, codebook))
    ]
    assert plain[0] < 0.83 * plain[1]

    feedback = Feedback(0.1, 512, (1.04,))
    outputs = [
        relative_error(inputs @ fed_back(backend, matrix, inputs, basis, code, feedback)[1].T, inputs @ matrix.T) ** 2
        for code in (TRELLISES[bits], codebook)
    ]
    assert outputs[0] < 0.86 * outputs[1]  # A codebook gains more from feedback, since it may take any column first.


@pytest.mark.parametrize("codebook", [Codebook.solve(96), TRELLISES[4]], ids=["codebook", "trellis"])
@pytest.mark.parametrize("inputs", [torch.eye(96), torch.zeros(0, 96)], ids=["even inputs", "none"])
def test_degenerate_rows_get_finite_scales(backend, inputs, codebook):
    matrix = torch.tensor([0.0, 0.5, 1e-30])[:, None].repeat(1, 96)
    weight, rounded = fed_back(backend, matrix, inputs, Basis(Rotation.draw(96)), codebook)
    assert weight.scales.isfinite().all() and not rounded[0].any()
    assert relative_error(rounded[1], matrix[1]) < 0.15 and rounded[2].abs().max() < 1e-29


@given(st.sampled_from([7, 64, 96, 200]), st.integers(5, 200), st.floats(0, 1))
def test_the_hessian_is_pulled_toward_its_unrotated_diagonal(width, size, pull):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(30, width, generator=generator) * torch.logspace(0, -1, width)
    basis = Basis(Rotation.draw(width), torch.rand(width, generator=generator) + 0.5)
    plain = inputs.T @ inputs
    expected = basis.inputs(basis.inputs(plain.lerp(plain.diagonal().diag(), pull)).T)
    groups = dict(_hessians(inputs, plain.diagonal(), basis, pull, size))
    assert list(groups) == list(range(0, width, size))
    for begin, hessian in groups.items():
        own = slice(begin, begin + size)
        assert relative_error(hessian, expected[own, own] / expected.diagonal().mean()) < 1e-4
