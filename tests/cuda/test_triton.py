"""The Triton product: its results in the interpreter and on a GPU, its compiled code, and life without it."""

import re
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("triton")

from orbitquant.errors import FallbackWarning
from orbitquant.kernels.cuda import CudaBackend, Fallback
from orbitquant.kernels.experts import ExpertMatmul
from orbitquant.kernels.matmul import Activation, Combine, Matmul, gated_row_order
from orbitquant.kernels.matrix import Format
from orbitquant.kernels.self_test.products import gemm_mismatch, grouped_gemm_mismatch
from orbitquant.method.packing import pack
from orbitquant.method.weights import Weight
from tests.backends import ORACLE, relative_error, run, run_beside_oracle
from tests.cuda.binaries import LEAST_SHARED_BYTES, resources
from tests.cuda.layer import same_bits
from tests.cuda.triton_tools import InterpretedBackend, compile_for
from tests.emulator.backend import emulated_backend
from tests.kernels.inputs import (
    CODEBOOKS,
    activations,
    integer_codebook,
    random_activations,
    random_weight,
    signed_codebook,
)
from tests.kernels.test_experts import like_gpt_oss, route
from tests.kernels.test_matmul import EXACT_FORMATS, product, trellises

# A test of the kernel must not pass on its fallback.
pytestmark = pytest.mark.filterwarnings("error::orbitquant.errors.FallbackWarning")

QUANTIZED_FORMATS = [*EXACT_FORMATS, Format.INT8_GROUPS]


@pytest.fixture(scope="module", params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def gemm(request):
    return InterpretedBackend() if request.param == "interpreter" else CudaBackend(torch.device("cuda", 0))


@pytest.fixture(scope="module", autouse=True)
def private_compiler_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.mark.parametrize("format", QUANTIZED_FORMATS)
@pytest.mark.parametrize(("rows", "outputs", "width"), [(9, 1, 24), (128, 128, 64), (130, 150, 576), (257, 47, 100)])
def test_sums_equal_the_reference(gemm, format, rows, outputs, width):
    [(result, expected)] = run_beside_oracle(gemm, product(format, rows, outputs, width))
    assert torch.equal(result, expected) if format in EXACT_FORMATS else relative_error(result, expected) < 1e-5


@given(levels=st.lists(st.integers(-127, 127), min_size=2, max_size=16))
def test_any_signed_codebook(gemm, levels):
    build = product(Format.CODEBOOK4, 9, 32, 64, codebook=integer_codebook((levels * 8)[:16]))
    assert all(torch.equal(*pair) for pair in run_beside_oracle(gemm, build))


@given(magnitudes=st.lists(st.integers(1, 127), min_size=16, max_size=16))
def test_any_magnitudes(gemm, magnitudes):
    build = product(Format.CODEBOOK5, 9, 32, 64, codebook=signed_codebook(magnitudes))
    assert all(torch.equal(*pair) for pair in run_beside_oracle(gemm, build))


@given(trellis=trellises())
def test_any_trellis(gemm, trellis):
    build = product(Format[f"TRELLIS{trellis.bits}"], 9, 32, 128, codebook=trellis)
    assert all(torch.equal(*pair) for pair in run_beside_oracle(gemm, build))


def test_sums_beyond_float32_s_integers_are_exact(gemm):
    width = 4096
    signs = torch.where(torch.rand(16, width, generator=torch.Generator().manual_seed(0)) < 0.9, 1, -1)

    def build(backend):
        codes = pack(torch.where(signs > 0, 15, 0).to(torch.uint8), 4)
        weight = backend.matrix(Weight(codes, width, torch.ones(16), integer_codebook([-127, *range(14), 127])))
        x = activations((127 * signs).to(torch.int8), torch.ones(16), backend.device)
        return [Matmul(x, weight, out := torch.empty(16, 16, device=backend.device))], [out]

    assert torch.equal(run(gemm, build)[0], (127 * 127 * signs @ signs.T).float())


@pytest.mark.parametrize(
    ("format", "activation", "gated", "combine", "softcap"),
    [
        (Format.CODEBOOK4, Activation.SILU, True, Combine.STORE, 0.0),
        (Format.CODEBOOK4, Activation.GELU, False, Combine.ADD, 0.0),
        (Format.INT8, Activation.NONE, False, Combine.STORE, 2.0),
        (Format.INT8, Activation.GELU_TANH, True, Combine.ADD, 30.0),
        (Format.INT8_GROUPS, Activation.SILU, False, Combine.MULTIPLY, 0.0),
    ],
)
def test_epilogues_write_their_rows_and_columns_and_no_others(gemm, format, activation, gated, combine, softcap):
    def build(backend):
        weight = random_weight(format, 278 if gated else 139, 128)
        weight = backend.matrix(weight.select(gated_row_order(139)) if gated else weight)
        x = random_activations(format, 21, 128, backend.device)
        bias, table = torch.randn(16 * weight.tiles).to(backend.device), torch.randn(23, 143).to(backend.device)
        return [Matmul(x, weight, table[1:22, 1:140], bias, softcap, activation, gated, combine)], [table]

    [(result, expected)] = run_beside_oracle(gemm, build)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("format", QUANTIZED_FORMATS)
def test_a_range_of_the_weight_s_rows(gemm, format):
    def build(backend):
        weight = backend.matrix(random_weight(format, 111, 128)).row_range(32, 111)
        x, out = random_activations(format, 12, 128, backend.device), torch.zeros(12, 79, device=backend.device)
        return [Matmul(x, weight, out)], [out]

    assert relative_error(*run_beside_oracle(gemm, build)[0]) < 1e-5


def in_one_and_in_steps(op):
    """Gives the ops that compute a Matmul at once and 8 rows at a time, and their two outputs."""
    stepped = op.out.clone()
    ops = [op]
    for begin in range(0, op.x.rows, 8):
        rows = slice(begin, begin + 8)
        ops.append(replace(op, x=replace(op.x, values=op.x.values[rows], scales=op.x.scales[rows]), out=stepped[rows]))
    return ops, [op.out, stepped]


def assert_same_bits(result, expected):
    assert torch.equal(result.isnan(), expected.isnan())
    assert same_bits([result[~result.isnan()]], [expected[~expected.isnan()]])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy warns of the infinities.
@pytest.mark.parametrize(
    ("activation", "gated", "combine", "softcap"),
    [
        (Activation.SILU, True, Combine.STORE, 0.0),
        (Activation.GELU, False, Combine.MULTIPLY, 0.0),
        (Activation.GELU_TANH, True, Combine.STORE, 0.0),
        (Activation.NONE, False, Combine.STORE, 7.3),
        (Activation.NONE, False, Combine.ADD, 0.0),
    ],
)
def test_an_epilogue_has_the_bits_of_the_gemv(gemm, activation, gated, combine, softcap):
    """The rows' sizes go from subnormal to infinite."""
    sizes = torch.tensor([0, 1e-41, 3e-38, 1e-20, *torch.logspace(-3, 3, 25), -1, 1e20, torch.inf, torch.nan])

    def build(backend):
        weight = backend.matrix(random_weight(Format.INT8, 256, 64))
        x = random_activations(Format.INT8, len(sizes), 64, backend.device)
        x.scales.mul_(sizes.to(backend.device))
        out = (torch.randn(len(sizes), 128 if gated else 256) * sizes[:, None]).to(backend.device)
        return in_one_and_in_steps(Matmul(x, weight, out, None, softcap, activation, gated, combine))

    assert_same_bits(*run(gemm, build))


@pytest.mark.parametrize(("outputs", "width"), [(16, 64), (40, 1088), (130, 2048), (2100, 576)])
def test_group_scales_are_added_in_the_order_of_the_gemv(gemm, outputs, width):
    def build(backend):
        [op], _ = product(Format.INT8_GROUPS, 9, outputs, width)(backend)
        return in_one_and_in_steps(replace(op, bias=torch.randn(16 * op.weight.tiles).to(backend.device)))

    assert same_bits(*([each] for each in run(gemm, build)))


def expert_product(backend, format, logits, chosen, gated):
    """A Route and its ExpertMatmul: an up matrix if gated, and else a down matrix."""
    rows, experts = logits.shape
    routed = route(logits, chosen, backend.device)
    x = random_activations(format, rows if gated else rows * chosen, 192, backend.device)
    weight = backend.matrix(random_weight(format, experts * 144, 192))
    out = torch.full((rows * chosen, 70 if gated else 139), torch.nan, device=backend.device)
    op = ExpertMatmul(x, weight, routed.routing, out, Activation.SILU if gated else Activation.NONE, gated)
    return routed, like_gpt_oss(op) if format in (Format.MXFP4, Format.INT8) else op


@pytest.mark.parametrize(
    ("format", "gated", "counts"),
    [
        (Format.TRELLIS4, True, [0, 64, 1, 0, 63, 65, 0]),
        (Format.TRELLIS3, False, [2, 65]),
        (Format.CODEBOOK5, False, [129, 0, 3]),
        (Format.INT8, True, [63, 63, 2]),
        (Format.INT8_GROUPS, False, [0, 0, 128]),
        (Format.MXFP4, True, [3, 0, 66]),
        (Format.MXFP4, False, [65, 2]),
    ],
)
def test_the_grouped_product_has_the_bits_of_the_decode_kernel(gemm, format, gated, counts):
    """`counts` is the number of rows that choose each expert first. With `gated` all choose a further one as well."""
    torch.manual_seed(0)
    favourites = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    logits = torch.eye(len(counts) + 1)[favourites[torch.randperm(len(favourites))]]
    logits[:, -1] = 0.5
    routed, op = expert_product(gemm, format, logits, 2 if gated else 1, gated)
    decoded = replace(op, out=op.out.clone())
    assert not gemm.has_kernel(op)
    gemm.record([routed, op])()
    gemm.record_native([decoded])[0]()
    assert same_bits([op.out.cpu()], [decoded.out.cpu()]) and op.out.isfinite().all()


def test_experts_fall_back_to_the_decode_kernel_and_other_products_keep_triton(monkeypatch):
    def fail(op):
        raise RuntimeError("no such layout")

    def build(backend):
        routed, op = expert_product(backend, Format.CODEBOOK4, torch.randn(20, 3), 2, True)
        return [routed, op], [op.out]

    backend = emulated_backend()
    monkeypatch.setattr(backend, "launch_gemm", fail)
    with pytest.warns(
        FallbackWarning, match=r"experts run on the decode kernel: Triton failed .*no such layout"
    ) as caught:
        results = [run(backend, build) for _ in range(2)]
    assert len(caught) == len(backend.fallbacks) == 1 and Fallback.NO_GEMM not in backend.causes
    assert all(same_bits(result, run(emulated_backend(), build)) for result in results)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("no room"), RuntimeError("Triton Error [CUDA]: out of memory")]
)
def test_a_lack_of_memory_is_raised_and_does_not_cost_triton(monkeypatch, error):
    def fail(op):
        raise error

    backend = emulated_backend()
    monkeypatch.setattr(backend, "launch_gemm", fail)
    with pytest.raises(torch.OutOfMemoryError):
        run(backend, product(Format.CODEBOOK4, 20, 32, 64))
    assert backend.fallbacks == ()


def test_the_self_test_check_passes(gemm):
    assert gemm_mismatch(gemm) is None
    assert grouped_gemm_mismatch(gemm) is None


def test_the_self_test_check_notices_one_wrong_level():
    class Faulty(InterpretedBackend):
        def launch_gemm(self, op):
            first, *others = op.weight.codebook
            super().launch_gemm(replace(op, weight=replace(op.weight, codebook=(first + 1, *others))))

    assert "CODEBOOK4 weights differs" in gemm_mismatch(Faulty())
    assert "CODEBOOK4 weights differs" in grouped_gemm_mismatch(Faulty())


def test_without_triton_there_is_one_warning_and_a_result(monkeypatch):
    monkeypatch.setitem(sys.modules, "orbitquant.kernels.triton_gemm", None)
    backend, build = emulated_backend(), product(Format.CODEBOOK4, 20, 32, 64)
    monkeypatch.setattr(type(backend), "launch_gemm", CudaBackend.launch_gemm)
    assert backend.fallbacks == ()
    with pytest.warns(FallbackWarning, match="BF16 torch ops: Triton failed") as caught:
        results = [run(backend, build)[0] for _ in range(2)]
    assert len(caught) == 1 and "triton_gemm" in backend.fallbacks[0]
    assert all(torch.equal(result, run(ORACLE, build)[0]) for result in results)


def sample_op(format=Format.CODEBOOK4, rows=20, outputs=64, width=128):
    [op], _ = product(format, rows, outputs, width)(emulated_backend())
    return op


@pytest.mark.parametrize(
    ("architecture", "format"),
    [
        *((90, format) for format in QUANTIZED_FORMATS),
        *((number, format) for number in (80, 120) for format in CODEBOOKS),
    ],
)
def test_it_compiles_to_int8_tensor_cores_without_spills(architecture, format, tmp_path):
    kernel = compile_for(architecture, replace(sample_op(format), combine=Combine.ADD))
    assert_well_compiled(kernel, architecture, tmp_path)


@pytest.mark.parametrize(
    ("architecture", "format", "gated"),
    [
        (89, Format.TRELLIS4, True),
        (86, Format.TRELLIS3, True),
        (90, Format.CODEBOOK5, False),
        (120, Format.INT8_GROUPS, True),
        (89, Format.MXFP4, True),
        (90, Format.MXFP4, False),
    ],
)
def test_the_grouped_product_compiles_likewise(architecture, format, gated, tmp_path):
    _, op = expert_product(emulated_backend(), format, torch.zeros(20, 3), 2, gated)
    assert_well_compiled(compile_for(architecture, op), architecture, tmp_path)


@pytest.mark.parametrize(
    ("activation", "softcap", "fused_each"),
    [(Activation.GELU_TANH, 0.0, 16), (Activation.GELU, 30.0, 17 + 16)],
)
def test_an_epilogue_compiles_to_the_operations_that_it_spells_out(activation, softcap, fused_each, tmp_path):
    """`fused_each` is the number of multiply-adds in the source. A thread has 64 results."""
    kernel = compile_for(89, replace(sample_op(), activation=activation, softcap=softcap))
    assert_well_compiled(kernel, 89, tmp_path)
    assert kernel.asm["ptx"].count("fma.rn.f32") == 64 * fused_each


def assert_well_compiled(kernel, architecture, folder):
    ptx = kernel.asm["ptx"]
    assert ("wgmma.mma_async" if architecture == 90 else "mma.sync") in ptx
    assert ".s32.s8.s8" in ptx and "cp.async" in ptx
    assert not re.search(r"ld\.global\.[bus]8", ptx)  # Codes come in whole words.
    assert kernel.metadata.shared <= LEAST_SHARED_BYTES
    (folder / "gemm.cubin").write_bytes(kernel.asm["cubin"])
    [usage] = resources(folder / "gemm.cubin").values()
    assert usage["STACK"] == 0

    # The assembler fuses no instruction that names its rounding. Only the addition to the output may flush.
    floats = set(re.findall(r"\b([a-z][\w.]*)\.f32(?:x2)?\s", ptx))
    exact = {name for name in floats if name.startswith(("abs", "neg", "setp", "selp", "mov")) and "ftz" not in name}
    assert floats - exact <= {"add.rn", "sub.rn", "mul.rn", "fma.rn", "add.rn.ftz"}


def test_one_kernel_serves_every_size_and_alignment():
    ops = [sample_op(rows=rows) for rows in (9, 16, 17, 512)] + [sample_op(outputs=1, width=64)]
    ops += [sample_op(outputs=256, width=1024), replace(sample_op(), out=torch.empty(20, 67)[:, 1:65])]
    ops += [replace(op := sample_op(), weight=replace(op.weight, codebook=(1,)))]
    assert len({compile_for(90, replace(op, combine=Combine.ADD)).hash for op in ops}) == 1
