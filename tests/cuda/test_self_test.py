"""The self-test must pass good kernels, catch bad ones, and survive whatever its child does."""

import os
import re
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from orbitquant.errors import FallbackWarning
from orbitquant.kernels import self_test
from orbitquant.kernels.attention import Attention
from orbitquant.kernels.backend import TorchBackend
from orbitquant.kernels.candidates import Candidates
from orbitquant.kernels.draw import Draw
from orbitquant.kernels.experts import Route
from orbitquant.kernels.extensions import Unavailable
from orbitquant.kernels.feedback_rounding import FeedbackRounding
from orbitquant.kernels.indexer import ChooseBlocks
from orbitquant.kernels.matmul import Matmul
from orbitquant.kernels.op import TorchCall
from orbitquant.kernels.recurrent import Convolve, GatedConvolve, Recur
from orbitquant.kernels.rms_quant import RmsQuant
from orbitquant.kernels.self_test import checked_backend, checks, kernel_failure
from orbitquant.kernels.self_test.checks import Check
from orbitquant.kernels.self_test.prompt import prompt_mismatch
from orbitquant.kernels.self_test.step import step_mismatch
from orbitquant.kernels.self_test.verdicts import FAILURE_KEPT_S, remembered_failure
from orbitquant.kernels.streams import Inject
from tests.emulator.backend import emulated_backend


@pytest.fixture(autouse=True)
def verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("ORBITQUANT_CACHE", str(tmp_path))
    return tmp_path / "self-test"


def python(code):
    return [sys.executable, "-S", "-c", f"import os, sys, time; {code}"]


GPU = torch.device("cuda", 0)
PASSES, FAILS = python("pass"), python("print('a warning', file=sys.stderr); sys.exit('wrong sums')")


def faulty_backend(kind, damage):
    class Faulty(TorchBackend):
        def record(self, ops):
            return super().record([damage(op) if isinstance(op, kind) else op for op in ops])

    return Faulty(torch.device("cpu"), torch.float64)


def test_the_kernels_pass(kernels):
    assert step_mismatch(kernels) is None


def test_the_kernels_pass_without_a_graph(kernels):
    assert Check.KERNELS_WITHOUT_GRAPH.mismatch(kernels) is None


def test_the_step_has_the_fused_launches_of_one_row_and_the_separate_ones_of_two(monkeypatch):
    backend, programs = emulated_backend(), []
    monkeypatch.setattr(backend, "record_native", lambda ops: programs.append(backend.plan(ops)) or (int, 0))
    step_mismatch(backend)
    launched = {kernel for program in programs for kernel in program.kernels}
    assert programs[0].shared_bytes > 48 * 1024
    assert launched >= {"rms_quant+gemv", "rms_quant", "normalize+rms_quant", "normalize"}
    assert launched >= {"kv_append+ordered_attention", "kv_append+subwarp_attention"}


@pytest.mark.parametrize(
    ("kind", "damage", "named"),
    [
        (Attention, lambda op: replace(op, window=256), "hidden states"),
        (Attention, lambda op: replace(op, scale=torch.nan), "hidden states"),
        (Matmul, lambda op: op if op.wanted_tiles is None else replace(op, softcap=0.5), "logits"),
        (Matmul, lambda op: replace(op, softcap=0.1) if op.x.columns == 8192 else op, "products of 2048 rows"),
        (Candidates, lambda op: replace(op, count=17), "chosen tiles"),
        (Draw, lambda op: replace(op, noise=torch.ones(op.scoring.logits.shape[1])), "drawn tokens"),
    ],
)
def test_a_wrong_op_is_caught(kind, damage, named):
    assert named in step_mismatch(faulty_backend(kind, damage))


def test_the_prompt_has_the_launches_that_no_step_has(monkeypatch):
    backend = emulated_backend()
    programs = []
    monkeypatch.setattr(backend, "record_native", lambda ops: programs.append(backend.plan(ops)) or (int, 0))
    prompt_mismatch(backend)
    launched = {kernel for program in programs for kernel in program.kernels}
    assert {"multiply_float_rows", "place_slots", "round_groups", "normalize_narrow"} <= launched
    assert {"convolve_prompt", "recur_factors", "recur_prompt"} <= launched
    assert {"prompt_attention", "kv_append+subwarp_attention", "merge_segments"} <= launched
    assert {"index_append", "choose_blocks", "gathered_attention", "bf16_attention"} <= launched

    [wide_row] = (op for op in ops_of(prompt_mismatch) if isinstance(op, RmsQuant))
    assert backend.plan([wide_row]).scratch_bytes > 0


def ops_of(check):
    seen = []

    class Watching(TorchBackend):
        def record(self, ops):
            seen.extend(ops)
            return super().record(ops)

    check(Watching(torch.device("cpu"), torch.float64))
    return seen


def test_every_native_op_is_checked():
    readers = (Path(__file__).parents[2] / "csrc/read_ops.h").read_text()
    checked = {getattr(op, "kernel", None) for op in ops_of(step_mismatch) + ops_of(prompt_mismatch)}
    native = set(re.findall(r'kernel == "(\w+)"', readers))
    assert "embed" in native and native <= checked


@pytest.mark.parametrize(
    ("kind", "damage", "named"),
    [
        (Matmul, lambda op: replace(op, softcap=0.5), "router logits and wide rows"),
        (Route, lambda op: replace(op, logits=op.logits.roll(1, 0)), "sorted slots"),
        (Convolve, lambda op: replace(op, x=op.x.roll(1, 0)), "convolution states"),
        (Recur, lambda op: replace(op, strengths=None), "delta rule outputs"),
        (ChooseBlocks, lambda op: replace(op, queries=-op.queries), "chosen blocks of int8"),
        (Inject, lambda op: replace(op, gates=None), "streams in many rows"),
        (GatedConvolve, lambda op: replace(op, silu=False), "gated convolutions in a few rows"),
        (FeedbackRounding, lambda op: TorchCall(int), "weights rounded to a codebook and weights rounded to a trellis"),
    ],
)
def test_a_wrong_op_of_a_prompt_is_caught(kind, damage, named):
    assert named in prompt_mismatch(faulty_backend(kind, damage))


def test_wrong_last_bits_are_no_failure():
    class Imprecise(TorchBackend):
        def record(self, ops):
            return super().record([each for op in ops for each in (op, TorchCall(partial(disturb, op)))])

    def disturb(op):
        out = op.scoring.logits if isinstance(op, Candidates) else getattr(op, "out", None)
        if isinstance(out, torch.Tensor):
            out.mul_(1 + 2**-21 * torch.randn(out.shape, generator=generator))

    generator = torch.Generator().manual_seed(0)
    assert Check.KERNELS.mismatch(Imprecise(torch.device("cpu"), torch.float64)) is None


def test_a_verdict_is_kept_for_its_own_setup(verdicts):
    assert remembered_failure(["build", "GPU"], PASSES) is None
    assert remembered_failure(["build", "GPU"], FAILS) is None
    assert remembered_failure(["build", "other GPU"], FAILS) == "the self-test failed: wrong sums"
    assert f"wrong sums (delete {verdicts}" in remembered_failure(["build", "other GPU"], PASSES)
    assert [path.suffix for path in verdicts.iterdir()] == [".json"] * 2


def test_only_a_failure_expires(verdicts):
    remembered_failure(["good"], PASSES), remembered_failure(["bad"], FAILS)
    for path in verdicts.iterdir():
        os.utime(path, (0, time.time() - FAILURE_KEPT_S - 1))
    assert remembered_failure(["good"], FAILS) is None
    assert remembered_failure(["bad"], PASSES) is None


@pytest.mark.parametrize(
    ("command", "timeout_s", "cause"),
    [
        (python("os.kill(os.getpid(), 9)"), 60, "crashed with signal 9"),
        (python("os._exit(3)"), 60, "exit status 3"),
        (python("time.sleep(600)"), 0.2, "did not finish in 0.2 s"),
        (["/no/such/python"], 60, "could not start"),
    ],
)
def test_a_child_that_does_not_answer_is_a_failure(command, timeout_s, cause):
    assert cause in remembered_failure(["build"], command, timeout_s)


def test_a_full_gpu_leaves_no_verdict():
    assert "out of memory" in remembered_failure(["build"], python("sys.exit('CUDA error: out of memory')"))
    assert remembered_failure(["build"], PASSES) is None


@pytest.mark.parametrize("content", ["", '{"fail', "[]", "{}"])
def test_a_damaged_verdict_is_no_pass(verdicts, content):
    remembered_failure(["build"], PASSES)
    next(verdicts.iterdir()).write_text(content)
    assert "wrong sums" in remembered_failure(["build"], FAILS)


def test_an_unwritable_cache_is_no_failure(verdicts):
    verdicts.write_text("a file in the folder's place")
    assert remembered_failure(["build"], PASSES) is None


def test_a_missing_extension_needs_no_child(monkeypatch, verdicts):
    def missing(name):
        raise Unavailable("not built")

    monkeypatch.setattr(self_test, "load_extension", missing)
    assert kernel_failure(Check.KERNELS, torch.device("cuda", 0)) == "not built"
    assert not verdicts.exists()


def test_the_real_child_reports_a_gpu_that_it_cannot_use(monkeypatch, tmp_path):
    (tmp_path / "binary").write_text("a build")
    monkeypatch.setattr(self_test, "load_extension", lambda name: SimpleNamespace(__file__=tmp_path / "binary"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    failure = kernel_failure(Check.KERNELS, torch.device("cuda", 0))
    assert failure.startswith("the self-test failed") and "cuda" in failure.lower() and "\n" not in failure


@pytest.fixture
def children(monkeypatch):
    """Stands in for the child processes. It notes the checks in `asked`, and fails those in `failures`."""
    children = SimpleNamespace(asked=[], failures={})

    def answer(check, device, *build):
        children.asked.append(check)
        return children.failures.get(check)

    monkeypatch.setattr(self_test, "CudaBackend", lambda device: emulated_backend())
    monkeypatch.setattr(self_test, "load_extension", lambda name: SimpleNamespace(__file__=__file__))
    monkeypatch.setattr(self_test, "_check_in_child", answer)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3"))
    return children


def test_a_good_gpu_takes_two_children(children):
    backend = checked_backend(GPU)
    assert children.asked == [Check.KERNELS, Check.TRITON]
    assert backend.fallbacks == () and backend.tuning.overlap_launches and backend.captures_graphs


@pytest.mark.parametrize(
    ("failing", "effects"),
    [
        ([Check.KERNELS], ["launches do not overlap"]),
        ([Check.KERNELS, Check.KERNELS_WITHOUT_OVERLAP], ["launches do not overlap", "steps run without a CUDA graph"]),
        ([Check.TRITON], ["a prompt's experts run on the decode kernel"]),
        ([Check.TRITON, Check.TRITON_WITHOUT_EXPERTS], ["many-row products run as BF16 torch ops"]),
    ],
)
def test_the_back_end_does_without_what_failed_and_says_so(children, failing, effects):
    children.failures = dict.fromkeys(failing, "wrong sums")
    with pytest.warns(FallbackWarning) as caught:
        backend = checked_backend(GPU)
    assert backend.fallbacks == tuple(f"{effect}: wrong sums" for effect in effects)
    assert [str(warning.message).partition(":")[0] for warning in caught] == effects
    assert backend.tuning.overlap_launches == (Check.KERNELS not in failing)
    assert backend.captures_graphs == (Check.KERNELS_WITHOUT_OVERLAP not in failing)


def test_kernels_that_fail_in_every_way_are_refused(children):
    children.failures = dict.fromkeys(Check, "wrong sums")
    with pytest.raises(Unavailable, match="wrong sums"):
        checked_backend(GPU)
    assert children.asked == [Check.KERNELS, Check.KERNELS_WITHOUT_OVERLAP, Check.KERNELS_WITHOUT_GRAPH]


def test_a_full_gpu_is_not_blamed_on_the_overlap(children):
    children.failures = {Check.KERNELS: "CUDA error: out of memory"}
    with pytest.raises(Unavailable, match="out of memory"):
        checked_backend(GPU)


@pytest.mark.parametrize(
    ("check", "overlaps", "captures"),
    [
        (Check.KERNELS, True, True),
        (Check.KERNELS_WITHOUT_OVERLAP, False, True),
        (Check.KERNELS_WITHOUT_GRAPH, False, False),
    ],
)
def test_a_retry_leaves_out_what_it_is_named_for(monkeypatch, check, overlaps, captures):
    monkeypatch.setattr(checks, "step_mismatch", lambda backend, graph: f"graph={graph}")
    assert check.tuning.overlap_launches == overlaps
    assert check.mismatch(None) == f"graph={captures}"


def test_a_missing_triton_is_done_without(children, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(FallbackWarning, match="Triton cannot be imported"):
        [cause] = checked_backend(GPU).fallbacks
    assert cause.startswith("many-row products run as BF16")


@pytest.mark.gpu
def test_this_gpu_passes(verdicts):
    assert checked_backend(torch.device("cuda")).fallbacks == ()
    assert len(list(verdicts.iterdir())) == 2
