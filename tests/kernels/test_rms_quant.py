from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orbitquant.kernels.rms_quant import ActivationCodebook, Activations, Mixing, Norm, Normalize, Quantizer, RmsQuant
from orbitquant.method.codebook import Codebook
from orbitquant.method.rotation import Rotation
from tests.backends import ORACLE, relative_error, run, run_beside_oracle

ROW_QUANTIZERS = [Quantizer.NONE, Quantizer.ABSMAX, Quantizer.CODEBOOK]  # test_mxfp4.py has the other.
WIDTHS = [7, 24, 128, 288, 576, 960, 1536, 2048, 8192]


def prepare(x, norm, quantizer, *, bits=4, rotate=True):
    rows, width = x.shape

    def build(backend):
        rotation = Rotation.draw(width) if rotate else Rotation.identity(width)
        shift = torch.randn(width) if norm is Norm.LAYER else None
        mixing = Mixing.of(rotation, torch.randn(width), shift, backend.device)
        codebook = None
        if quantizer is Quantizer.CODEBOOK:
            codebook = ActivationCodebook.of(Codebook.solve(width, bits), 1e-10, backend.device, exact=False)
        out = Activations.empty(
            rows, width, torch.float32 if quantizer is Quantizer.NONE else torch.int8, backend.device
        )
        out.values.fill_(99)
        offset_view = torch.nn.functional.pad(x, (1, 2)).to(backend.device)[:, 1:-2]
        return [RmsQuant(offset_view, norm, 1e-5, mixing, out, codebook)], [out.values, out.scales]

    return build


@pytest.mark.parametrize("quantizer", ROW_QUANTIZERS)
@given(rows=st.integers(1, 11), width=st.sampled_from(WIDTHS), norm=st.sampled_from(Norm), rotate=st.booleans())
def test_integers_equal_the_reference(backend, quantizer, rows, width, norm, rotate):
    x = torch.randn(rows, width, generator=torch.Generator().manual_seed(width)) + 0.3
    x[0, 3] = 3000  # As in a sequence's first token.
    values, scales = run_beside_oracle(backend, prepare(x, norm, quantizer, rotate=rotate))
    assert relative_error(*values) < 1e-6 if quantizer is Quantizer.NONE else torch.equal(*values)
    torch.testing.assert_close(*scales, rtol=1e-5, atol=0)


@pytest.mark.parametrize("quantizer", ROW_QUANTIZERS)
@given(width=st.sampled_from(WIDTHS))
def test_a_row_that_arrives_permuted_gives_the_same_bits(backend, quantizer, width):
    x = torch.randn(2, width, generator=torch.Generator().manual_seed(width))

    def permuted(backend):
        [op], outputs = prepare(x, Norm.NONE, quantizer)(backend)
        return [replace(op, x=op.x[:, op.mixing.order], mixing=op.mixing.for_permuted_input())], outputs

    assert all(map(torch.equal, run(backend, permuted), run(backend, prepare(x, Norm.NONE, quantizer))))


@pytest.mark.parametrize("bits", [2, 3, 6, 8])
def test_other_activation_widths(backend, bits):
    x = torch.randn(2, 576, generator=torch.Generator().manual_seed(bits))
    values, _ = run_beside_oracle(backend, prepare(x, Norm.RMS, Quantizer.CODEBOOK, bits=bits))
    assert torch.equal(*values)


@pytest.mark.parametrize("quantizer", ROW_QUANTIZERS)
@pytest.mark.parametrize("norm", [Norm.NONE, Norm.RMS])
def test_degenerate_rows_stay_finite(backend, quantizer, norm):
    x = torch.tensor([0.0, 1.0, 1e-30, 1e-40, 1e6])[:, None].repeat(1, 192)
    (values, expected), (scales, _) = run_beside_oracle(backend, prepare(x, norm, quantizer))
    restored = values * scales[:, None]
    assert restored.isfinite().all() and not restored[0].any()
    assert quantizer is Quantizer.NONE or torch.equal(values, expected)


@pytest.mark.parametrize("quantizer", ROW_QUANTIZERS)
@pytest.mark.parametrize("norm", Norm)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_input_is_not_quantized_away(backend, quantizer, norm, poison):
    x = torch.ones(2, 128).cumsum(1)
    x[1, 77] = poison
    values, scales = run(backend, prepare(x, norm, quantizer))
    assert (values * scales[:, None]).isfinite().all(dim=1).tolist() == [True, False]


def test_the_fused_norm_is_the_textbook_one():
    x = torch.randn(3, 576)
    gamma = torch.randn(576)
    rotation = Rotation.draw(576)
    out = Activations.empty(3, 576, torch.int8, ORACLE.device)
    RmsQuant(x, Norm.RMS, 1e-5, Mixing.of(rotation, gamma, None, ORACLE.device), out).reference()
    assert relative_error(out.dequantize(), rotation(torch.rms_norm(x, [576], gamma, 1e-5))) < 0.01


@given(width=st.sampled_from(WIDTHS), norm=st.sampled_from(Norm), accumulate=st.booleans(), in_place=st.booleans())
def test_normalize(backend, width, norm, accumulate, in_place):
    def build(backend):
        x, out, (weight, bias) = (torch.randn(rows, width).to(backend.device) for rows in (3, 3, 2))
        out = x if in_place else out
        return [Normalize(x, norm, 1e-6, weight, bias if norm is Norm.LAYER else None, out, accumulate, 0.5)], [out]

    [(result, expected)] = run_beside_oracle(backend, build)
    assert relative_error(result, expected) < 1e-6
