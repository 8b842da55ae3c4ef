"""Fusing and overlapping launches must change nothing but the time."""

from dataclasses import replace

import pytest
import torch

from orbitquant.kernels.cuda import VARIANTS, CudaBackend, Tuning
from orbitquant.kernels.matmul import Matmul
from orbitquant.kernels.matrix import Format
from orbitquant.kernels.rms_quant import Norm, Normalize
from orbitquant.kernels.trace import trace_launches
from tests.backends import ORACLE, relative_error, run
from tests.cuda.binaries import LEAST_SHARED_BYTES
from tests.cuda.layer import layer, quantization, same_bits
from tests.emulator.backend import emulated_backend
from tests.kernels.inputs import DENSE_FORMATS, make_rows, make_scoring, random_weight, sampling_ops

ONE_AT_A_TIME = Tuning(overlap_launches=False, fuse_append=False, fuse_quant_width=0, prefetch_percent=0)


def assert_fused_equals_unfused(tuned, build, tuning=VARIANTS["default"]):
    expected = run(tuned(ONE_AT_A_TIME), build)
    assert relative_error(expected[0], run(ORACLE, build)[0]) < 0.01
    assert same_bits(run(tuned(tuning), build), expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_gives_the_same_bits(tuned, variant):
    assert_fused_equals_unfused(tuned, layer([300]), VARIANTS[variant])


@pytest.mark.parametrize("format", DENSE_FORMATS)
@pytest.mark.parametrize("cache_type", [torch.int8, torch.bfloat16])
def test_fused_equals_unfused_in_every_format(tuned, format, cache_type):
    assert_fused_equals_unfused(tuned, layer([130], format=format, cache_type=cache_type, sizes=(96, 160, 7, 1, 80)))


def test_fused_attention_skips_inactive_rows(tuned):
    assert_fused_equals_unfused(tuned, layer([300, 4, 256], active=[1, 0, 1]))


def test_fused_attention_sees_the_other_rows_of_its_sequence(tuned):
    assert_fused_equals_unfused(tuned, layer([254, 255, 256, 257], sequence=0))


@pytest.mark.parametrize(("rows", "launches"), [(1, 5), (2, 9), (8, 9)])
def test_launches_in_a_layer_of_llama_3_2_1b(kernels, rows, launches):
    ops, _ = layer([0] * rows, sizes=(2048, 8192, 32, 8, 64))(kernels)
    assert kernels.record(ops).launches == launches


@pytest.mark.parametrize("norm", [Norm.RMS, Norm.LAYER])
@pytest.mark.parametrize(("rows", "accumulate"), [(1, True), (3, True), (3, False)])
def test_a_norm_after_a_sublayer_shares_a_launch_with_the_next_quantization(tuned, kernels, norm, rows, accumulate):
    """That keeps OLMo2 and Gemma 4 to nine a layer. A norm that does not accumulate is --no-fuse-rms-quant's."""

    def build(backend):
        (x, residual), (weight, bias) = (torch.randn(2, *shape, 2100).to(backend.device) for shape in ([rows], []))
        normalize = Normalize(x, norm, 1e-6, weight, bias if norm is Norm.LAYER else None, residual, accumulate, 0.5)
        return [normalize, quant := quantization(residual)], [residual, quant.out.values, quant.out.scales]

    expected = ["normalize+rms_quant"] if accumulate else ["normalize", "rms_quant"]
    assert kernels.plan(build(kernels)[0]).kernels == expected
    assert_fused_equals_unfused(tuned, build)


@pytest.mark.parametrize("width", [16, 100, 128, 200, 256])
def test_a_warp_normalizes_a_narrow_row_with_the_bits_of_a_block(tuned, width):
    def build(backend):
        x, residual = torch.randn(2, 11, width).to(backend.device)
        normalize = Normalize(x, Norm.RMS, 1e-6, torch.randn(width).to(backend.device), None, residual, True)
        return [normalize, quantization(residual)], [residual]

    unfused = tuned(ONE_AT_A_TIME)
    assert unfused.plan(build(unfused)[0]).kernels == ["normalize_narrow", "rms_quant"]
    assert_fused_equals_unfused(tuned, build)


@pytest.mark.parametrize(("positions", "heads", "waits"), [([3], 1, False), ([3], 64, True), ([3, 3], 64, False)])
def test_a_gemv_does_not_start_early_behind_an_attention_that_fills_the_gpu(positions, heads, waits):
    backend = emulated_backend()
    ops, _ = layer(positions, sizes=(64, 64, heads, heads, 16))(backend)
    program = backend.plan(ops)
    late = [index for index, early in enumerate(program.starts_early) if not early]
    # With several rows a quantization follows the attention, and holds the GEMV back until the attention has gone.
    assert late == ([0, len(program.kernels) - 3] if waits else [0])


def test_attention_right_after_a_draw_sees_the_new_position(tuned):
    """It reads its row ahead of the dependency wait."""

    def build(backend):
        (_, _, append, attention, *_), _ = layer([20])(backend)
        append.rows.copy_(make_rows(backend.device, position=[19]))
        scoring = replace(make_scoring(torch.randn(1, 64), [{}], backend.device), rows=append.rows)
        return [*sampling_ops(scoring), append, attention], [attention.out]

    assert_fused_equals_unfused(tuned, build)


@pytest.mark.parametrize("width", [8192, 13248, 13312, 16832, 16896, 32768])
def test_the_planner_stays_within_the_least_shared_memory(tuned, width):
    """An H100 would hide an overrun. Wide rows are first left unfused, and then kept in scratch memory."""
    backend = tuned(Tuning(fuse_quant_width=1 << 20))
    ops, _ = layer([0], sizes=(64, width, 4, 1, 512))(backend)
    assert 0 < backend.plan(ops).shared_bytes <= LEAST_SHARED_BYTES


def test_a_trace_has_the_end_of_every_block_of_every_launch(kernels):
    ops, _ = layer([300])(kernels)
    traces = trace_launches(kernels, ops, replays=2)
    assert [trace.kernel for trace in traces] == kernels.plan(ops).kernels
    ends = torch.stack([trace.ended_ns.amax(dim=1) for trace in traces], dim=1).flatten().tolist()
    assert ends == sorted(ends) and ends[0] < ends[-1] and all(trace.ended_ns.min() > 0 for trace in traces)
    assert len(traces[0].multiprocessors.unique()) > 1


def test_a_product_that_overwrites_its_input_is_not_fused(kernels):
    def build(backend):
        x = torch.randn(1, 128).to(backend.device)
        quant = quantization(x)
        return [quant, Matmul(quant.out, backend.matrix(random_weight(Format.INT8, 128, 128)), x)], [x]

    assert kernels.plan(build(kernels)[0]).kernels == ["rms_quant", "gemv"]
    assert relative_error(run(kernels, build)[0], run(ORACLE, build)[0]) < 1e-6


@pytest.mark.gpu
def test_overlapped_launches_never_race_in_a_graph():
    """Real widths fill the GPU, and many replays give a race many chances."""

    def replayed(tuning):
        torch.manual_seed(0)
        backend = CudaBackend(torch.device("cuda", 0), tuning)
        ops, outputs = layer([3000], sizes=(2048, 8192, 32, 8, 64))(backend)
        program, graph = backend.record(ops * 8), torch.cuda.CUDAGraph()
        program()
        with torch.cuda.graph(graph):
            program()
        for _ in range(200):
            graph.replay()
        return [output.cpu() for output in outputs]

    expected = replayed(ONE_AT_A_TIME)
    assert expected[0].isfinite().all()
    assert same_bits(replayed(Tuning()), expected)
