import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orbitquant.codebook import Codebook
from orbitquant.error_feedback import hessian_of, round_with_feedback
from orbitquant.packing import pack, unpack
from orbitquant.rotation import Rotation
from orbitquant.rounding import round_to_codebook, round_to_int8
from orbitquant.weights import Basis
from tests.backends import relative_error


@given(st.sampled_from([2, 3, 4, 6, 8]), st.lists(st.integers(0, 255), min_size=1, max_size=70))
def test_packing_is_one_little_endian_stream(bits, values):
    codes = [value % (1 << bits) for value in values]
    packed = pack(torch.tensor(codes, dtype=torch.uint8), bits)
    assert int.from_bytes(bytes(packed.tolist()), "little") == sum(code << (bits * i) for i, code in enumerate(codes))
    assert unpack(packed, bits, len(codes)).tolist() == codes


@given(st.integers(1, 1000), st.integers(0, 2**32))
def test_a_rotation_keeps_products_and_can_be_undone(width, seed):
    rotation, x = Rotation.draw(width, seed), torch.randn(3, width, generator=torch.Generator().manual_seed(seed))
    assert relative_error(rotation(x) @ rotation(x).T, x @ x.T) < 1e-5
    assert relative_error(rotation.inverse(rotation(x)), x) < 1e-5


BASIS, CODEBOOK = Basis(Rotation.draw(96)), Codebook.solve(96)
ROUNDINGS = {
    "codebook": lambda matrix: round_to_codebook(matrix, BASIS, CODEBOOK),
    "int8": lambda matrix: round_to_int8(matrix, BASIS),
    "groups": lambda matrix: round_to_int8(matrix, BASIS, grouped=True),
    "feedback": lambda matrix: round_with_feedback(matrix, torch.eye(96), BASIS, CODEBOOK),
    "feedback without inputs": lambda m: round_with_feedback(m, torch.zeros(96, 96), BASIS, CODEBOOK),
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_degenerate_rows_get_finite_scales(rounding):
    matrix = torch.tensor([0.0, 0.5, 1e-30])[:, None].repeat(1, 96)
    restored = BASIS.original_weights((weight := ROUNDINGS[rounding](matrix)).dequantize())
    assert weight.scales.isfinite().all() and not restored[0].any()
    assert relative_error(restored[1], matrix[1]) < 0.15 and restored[2].abs().max() < 1e-29


def test_error_feedback_beats_nearest_rounding_on_correlated_inputs():
    torch.manual_seed(0)
    inputs, matrix = (
        torch.randn(2000, 96) @ (torch.randn(96, 96) * torch.logspace(0, -2, 96)[:, None]),
        torch.randn(48, 96),
    )
    fed_back = round_with_feedback(matrix, hessian_of([inputs]), BASIS, CODEBOOK)
    errors = [
        relative_error(BASIS.inputs(inputs) @ weight.dequantize().T, inputs @ matrix.T)
        for weight in (fed_back, round_to_codebook(matrix, BASIS, CODEBOOK))
    ]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("width", [96, 200, 1100])
def test_the_blocked_hessian_is_the_whole_product(width):
    inputs = torch.randn(30, width, generator=torch.Generator().manual_seed(0))
    assert relative_error(hessian_of(inputs.split(16)), inputs.T @ inputs) < 1e-6
