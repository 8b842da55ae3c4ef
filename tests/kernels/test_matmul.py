from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orbitquant.kernels.matmul import Activation, Combine, Matmul, gated_row_order
from orbitquant.kernels.matrix import Format
from orbitquant.method.packing import pack
from orbitquant.method.trellis import Trellis
from orbitquant.method.weights import Weight
from tests.backends import ORACLE, relative_error, run, run_beside_oracle
from tests.kernels.inputs import (
    DENSE_FORMATS,
    activations,
    integer_codebook,
    random_activations,
    random_weight,
    signed_codebook,
)

EXACT_FORMATS = [Format.CODEBOOK4, Format.CODEBOOK5, Format.TRELLIS4, Format.TRELLIS3, Format.INT8]


def product(format, rows, outputs, width, **weight_options):
    def build(backend):
        weight = backend.matrix(random_weight(format, outputs, width, **weight_options))
        out = torch.full((rows, outputs), torch.nan, device=backend.device)
        return [Matmul(random_activations(format, rows, width, backend.device), weight, out)], [out]

    return build


@given(
    format=st.sampled_from(DENSE_FORMATS),
    rows=st.integers(1, 8),
    outputs=st.integers(1, 150),
    width=st.sampled_from([24, 64, 100, 288, 576, 960, 2560]),
)
def test_gemv_equals_the_reference(backend, format, rows, outputs, width):
    [(result, expected)] = run_beside_oracle(backend, product(format, rows, outputs, width))
    assert torch.equal(result, expected) if format in EXACT_FORMATS else relative_error(result, expected) < 1e-5


@pytest.mark.parametrize("format", DENSE_FORMATS)
@pytest.mark.parametrize("rows", [9, 31, 70])
def test_gemm_equals_the_reference(backend, format, rows):
    [(result, expected)] = run_beside_oracle(backend, product(format, rows, 83, 576))
    if backend.name == "cpu" and format in EXACT_FORMATS:
        assert torch.equal(result, expected)
    assert relative_error(result, expected) < (1e-2 if backend.device.type == "cuda" else 1e-5)  # BF16 on a GPU


@given(levels=st.lists(st.integers(-127, 127), min_size=16, max_size=16), rows=st.integers(1, 8))
def test_any_signed_codebook(backend, levels, rows):
    build = product(Format.CODEBOOK4, rows, 32, 128, codebook=integer_codebook(levels))
    [(result, expected)] = run_beside_oracle(backend, build)
    assert torch.equal(result, expected)


@given(magnitudes=st.lists(st.integers(1, 127), min_size=16, max_size=16), rows=st.integers(1, 8))
def test_any_magnitudes(backend, magnitudes, rows):
    build = product(Format.CODEBOOK5, rows, 32, 128, codebook=signed_codebook(magnitudes))
    assert torch.equal(*run_beside_oracle(backend, build)[0])


@given(largest=st.integers(1, 64), rows=st.sampled_from([1, 3, 8, 21]), loud_share=st.sampled_from([0, 0.1, 0.5, 1]))
def test_small_levels_give_exact_sums_however_loud_the_input(backend, largest, rows, loud_share):
    """A CPU without VNNI adds up runs of such products in 16 bits."""

    def build(backend):
        codebook = integer_codebook([-largest, largest] + [largest - 1] * 14)
        weight = random_weight(Format.CODEBOOK4, 32, 192, codebook)
        x = torch.randn(rows, 192) * 30
        x = torch.where(torch.rand(rows, 192) < loud_share, 127 * torch.randn(rows, 1).sign(), x).clamp(-127, 127)
        x = activations(x.to(torch.int8), torch.ones(rows), backend.device)
        out = torch.empty(rows, 32)
        out = out.to(backend.device)
        return [Matmul(x, backend.matrix(weight), out)], [out]

    rows = rows if backend.name == "cpu" else min(rows, 8)
    assert torch.equal(*run_beside_oracle(backend, build)[0])


@st.composite
def trellises(draw):
    """Any that the kernels take, up to the widest."""
    least = draw(st.integers(-127, 0))
    count = draw(st.sampled_from([8, 16]))
    others = draw(st.lists(st.integers(least, least + 112), min_size=count - 2, max_size=count - 2))
    return Trellis(tuple(draw(st.permutations([least, least + 112, *others]))))


@given(trellis=trellises(), rows=st.sampled_from([1, 3, 8, 21]), loud_share=st.sampled_from([0, 0.1, 1]))
def test_any_trellis_gives_exact_sums_however_loud_the_input(backend, trellis, rows, loud_share):
    """Loud words are multiplied apart, out of their order."""

    def build(backend):
        weight = random_weight(Format[f"TRELLIS{trellis.bits}"], 32, 192, trellis)
        x = (torch.randn(rows, 192) * 30).clamp(-127, 127).masked_fill(torch.rand(rows, 192) < loud_share, 127)
        out = torch.empty(rows, 32, device=backend.device)
        x = activations(x.to(torch.int8), torch.ones(rows), backend.device)
        return [Matmul(x, backend.matrix(weight), out)], [out]

    assert trellis.suits_the_kernels
    rows = rows if backend.name == "cpu" else min(rows, 8)
    assert torch.equal(*run_beside_oracle(backend, build)[0])


@pytest.mark.parametrize("format", [Format.CODEBOOK4, Format.CODEBOOK5, Format.INT8])
@pytest.mark.parametrize("rows", [1, 4])
def test_extreme_values_neither_saturate_nor_overflow(backend, format, rows):
    width = 32768
    signs = torch.stack([torch.ones(width), -torch.ones(width), *torch.randn(14, width).sign()])

    def build(backend):
        weight = Weight((127 * signs).to(torch.int8), width, torch.ones(16))
        if format is Format.CODEBOOK4:
            codes = pack(torch.where(signs > 0, 15, 0).to(torch.uint8), 4)
            weight = Weight(codes, width, torch.ones(16), integer_codebook([-127, *range(14), 127]))
        if format is Format.CODEBOOK5:
            codes = torch.where(signs > 0, 31, 0).to(torch.uint8)
            weight = Weight.coded(codes, torch.ones(16), signed_codebook([*range(1, 16), 127]))
        x = activations((127 * signs[:rows]).to(torch.int8), torch.ones(rows), backend.device)
        out = torch.empty(rows, 16, device=backend.device)
        return [Matmul(x, backend.matrix(weight), out)], [out]

    [result] = run(backend, build)
    assert torch.equal(result, (127 * 127 * signs[:rows].double() @ signs.double().T).float())


@pytest.mark.parametrize("bits", [3, 4])
def test_a_trellis_with_the_widest_levels_neither_saturates_nor_overflows(backend, bits):
    width = 32768
    trellis = Trellis((0,) * (2**bits - 1) + (112,))

    def build(backend):
        codes = torch.full((16, width), trellis.nibbles[-1], dtype=torch.uint8)
        values = torch.tensor([[127], [-127]], dtype=torch.int8).repeat(1, width)
        x, out = activations(values, torch.ones(2), backend.device), torch.empty(2, 16, device=backend.device)
        return [Matmul(x, backend.matrix(Weight.coded(codes, torch.ones(16), trellis)), out)], [out]

    assert torch.equal(*run_beside_oracle(backend, build)[0])


@given(
    format=st.sampled_from(DENSE_FORMATS),
    rows=st.sampled_from([1, 2, 5]),
    activation=st.sampled_from(Activation),
    gated=st.booleans(),
    combine=st.sampled_from(Combine),
    softcap=st.sampled_from([0.0, 2.0]),
)
def test_epilogues_write_their_columns_and_no_others(backend, format, rows, activation, gated, combine, softcap):
    def build(backend):
        weight = random_weight(format, 86 if gated else 43, 128)
        weight = backend.matrix(weight.select(gated_row_order(43)) if gated else weight)
        x = random_activations(format, rows, 128, backend.device)
        bias = torch.randn(16 * weight.tiles).to(backend.device)
        table = torch.randn(rows, 47).to(backend.device)
        return [Matmul(x, weight, table[:, 1:44], bias, softcap, activation, gated, combine)], [table]

    [(result, expected)] = run_beside_oracle(backend, build)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("format", DENSE_FORMATS)
def test_a_row_does_not_depend_on_its_neighbours(backend, format):
    def build(backend):
        weight = backend.matrix(random_weight(format, 40, 960))
        x = random_activations(format, 8, 960, backend.device)
        outs = [torch.empty(rows, 40, device=backend.device) for rows in (1, 2, 3, 8)]
        firsts = [activations(x.values[: len(out)], x.scales[: len(out)], backend.device) for out in outs]
        return [
            Matmul(first, weight, out, activation=Activation.SILU) for first, out in zip(firsts, outs, strict=True)
        ], outs

    *fewer, eight = run(backend, build)
    assert all(torch.equal(out, eight[: len(out)]) for out in fewer)


@pytest.mark.parametrize(("rows", "outputs", "width"), [(9, 5, 24), (16, 129, 1088), (21, 2100, 192)])
def test_many_rows_by_unquantized_weights_can_have_the_bits_of_a_step(backend, rows, outputs, width):
    def build(backend):
        weight = backend.matrix(random_weight(Format.BF16, outputs, width))
        x = random_activations(Format.BF16, rows, width, backend.device)
        whole, stepped = torch.full((2, rows, outputs), torch.nan, device=backend.device)
        ops = [Matmul(x, weight, whole, batch_invariant=True)]
        for own in (slice(begin, begin + 7) for begin in range(0, rows, 7)):
            ops.append(Matmul(replace(x, values=x.values[own], scales=x.scales[own]), weight, stepped[own]))
        return ops, [whole, stepped]

    assert torch.equal(*run(backend, build))


def test_wanted_tiles_of_a_row_range(backend):
    wanted = torch.tensor([[1, 0, 0, 0, 1], [0, 0, 1, 0, 0]], dtype=torch.uint8)

    def build(backend):
        weight = backend.matrix(random_weight(Format.INT8, 111, 128)).row_range(32, 111)
        x = random_activations(Format.INT8, 2, 128, backend.device)
        out = torch.zeros(2, 79, device=backend.device)
        return [Matmul(x, weight, out, wanted_tiles=wanted.to(backend.device))], [out]

    [(result, expected)] = run_beside_oracle(backend, build)
    mask = wanted.repeat_interleave(16, dim=1)[:, :79].bool()
    assert torch.equal(result[mask], expected[mask])


@pytest.mark.parametrize("format", Format)
def test_repacking_loses_nothing(backend, format):
    weight = random_weight(format, 21, 96 if format is Format.MXFP4 else 100)
    levels = backend.matrix(weight).levels()[:21].cpu()
    if format is Format.MXFP4:  # The kernels' levels are twice its values.
        levels = levels / 2
    assert torch.equal(levels, ORACLE.matrix(weight).levels()[:21].to(levels.dtype))


def test_mismatched_shapes_never_reach_a_kernel():
    weight = ORACLE.matrix(random_weight(Format.INT8, 16, 64))
    x = random_activations(Format.INT8, 2, 64, "cpu")
    with pytest.raises(ValueError, match=r"it must be torch.float32 \(2, 16\)"):
        Matmul(x, weight, torch.empty(1, 16))
    with pytest.raises(ValueError, match="does not give 17 columns"):
        Matmul(x, weight, torch.empty(2, 17))
