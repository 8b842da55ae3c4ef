import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orbitquant.codebook import Codebook
from orbitquant.error_feedback import Feedback, _hessians, round_with_feedback
from orbitquant.packing import pack, unpack
from orbitquant.rotation import Rotation
from orbitquant.rounding import round_to_codebook, round_to_int8
from orbitquant.weights import Basis, Weight
from tests.backends import relative_error


@given(st.sampled_from([2, 3, 4, 6, 8]), st.lists(st.integers(0, 255), min_size=1, max_size=70))
def test_packing_is_one_little_endian_stream(bits, values):
    codes = [value % (1 << bits) for value in values]
    packed = pack(torch.tensor(codes, dtype=torch.uint8), bits)
    assert int.from_bytes(bytes(packed.tolist()), "little") == sum(code << (bits * i) for i, code in enumerate(codes))
    assert unpack(packed, bits, len(codes)).tolist() == codes


@given(st.lists(st.integers(0, 31), min_size=1, max_size=70))
def test_five_bit_codes_are_a_magnitude_and_a_sign(codes):
    weight = Weight.coded(torch.tensor([codes], dtype=torch.uint8), torch.ones(1), codebook := Codebook.solve(96, 5))
    magnitudes, negative = unpack(weight.nibbles(), 4, len(codes)), unpack(weight.signs(), 1, len(codes))
    assert weight.codes().tolist() == [codes]
    assert torch.equal(codebook.centroids[16 + magnitudes.int()] * (1 - 2.0 * negative), weight.dequantize())


@pytest.mark.parametrize("bits", [4, 5])
@pytest.mark.parametrize("width", [32, 576, 8192])
def test_small_levels_are_exact_and_cost_little(width, bits):
    best = Codebook.solve(width, bits)
    levels, step = (small := best.on_small_levels(width)).surrogate
    assert levels.max() <= 50 and relative_error(levels * step, small.centroids) < 1e-6
    x = torch.nn.functional.normalize(torch.randn(2**18 // width, width, generator=torch.Generator().manual_seed(0)))
    errors = [relative_error(each.centroids[each.encode(x).int()], x) for each in (small, best)]
    assert errors[0] < 1.02 * errors[1]


@given(st.integers(1, 1000), st.integers(0, 2**32))
def test_a_rotation_keeps_products_and_can_be_undone(width, seed):
    rotation, x = Rotation.draw(width, seed), torch.randn(3, width, generator=torch.Generator().manual_seed(seed))
    assert relative_error(rotation(x) @ rotation(x).T, x @ x.T) < 1e-5
    assert relative_error(rotation.inverse(rotation(x)), x) < 1e-5


BASIS, CODEBOOK = Basis(Rotation.draw(96)), Codebook.solve(96)
FEEDBACK = Feedback(pull=0.01, group_columns=96, scale_factors=(1.0, 1.1))


def fed_back(matrix, inputs, codebook=CODEBOOK):
    return round_with_feedback(matrix, [inputs], inputs.square().sum(dim=0), BASIS, codebook, FEEDBACK)


ROUNDINGS = {
    "codebook": lambda matrix: round_to_codebook(matrix, BASIS, CODEBOOK),
    "int8": lambda matrix: round_to_int8(matrix, BASIS),
    "groups": lambda matrix: round_to_int8(matrix, BASIS, grouped=True),
    "feedback": lambda matrix: fed_back(matrix, torch.eye(96)),
    "feedback without inputs": lambda matrix: fed_back(matrix, torch.zeros(0, 96)),
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_degenerate_rows_get_finite_scales(rounding):
    matrix = torch.tensor([0.0, 0.5, 1e-30])[:, None].repeat(1, 96)
    restored = BASIS.original_weights((weight := ROUNDINGS[rounding](matrix)).dequantize())
    assert weight.scales.isfinite().all() and not restored[0].any()
    assert relative_error(restored[1], matrix[1]) < 0.15 and restored[2].abs().max() < 1e-29


@pytest.mark.parametrize("codebook", [CODEBOOK, Codebook.solve(96, 5).on_small_levels(96)])
def test_error_feedback_beats_nearest_rounding_on_correlated_inputs(codebook):
    torch.manual_seed(0)
    inputs, matrix = (
        torch.randn(2000, 96) @ (torch.randn(96, 96) * torch.logspace(0, -2, 96)[:, None]),
        torch.randn(48, 96),
    )
    errors = [
        relative_error(BASIS.inputs(inputs) @ weight.dequantize().T, inputs @ matrix.T)
        for weight in (fed_back(matrix, inputs, codebook), round_to_codebook(matrix, BASIS, codebook))
    ]
    assert errors[0] < 0.6 * errors[1]


@given(st.sampled_from([7, 64, 96, 200]), st.integers(5, 200), st.floats(0, 1))
def test_the_hessian_is_pulled_toward_its_unrotated_diagonal(width, group_columns, pull):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(30, width, generator=generator) * torch.logspace(0, -1, width)
    basis, plain = Basis(Rotation.draw(width), torch.rand(width, generator=generator) + 0.5), inputs.T @ inputs
    expected = basis.inputs(basis.inputs(plain.lerp(plain.diagonal().diag(), pull)).T)
    groups = list(_hessians(inputs.split(16), plain.diagonal(), basis, Feedback(pull, group_columns, (1.0,))))
    assert sum(len(hessian) for _, hessian in groups) == width
    for begin, hessian in groups:
        own = slice(begin, begin + len(hessian))
        assert len(hessian) <= group_columns
        assert relative_error(hessian, expected[own, own] / expected.diagonal().mean()) < 1e-4
