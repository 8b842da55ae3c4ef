"""The self-test must pass good kernels, catch bad ones, and survive whatever its child does."""

import os
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from orbitquant.errors import FallbackWarning
from orbitquant.kernels import self_test
from orbitquant.kernels.attention import Attention
from orbitquant.kernels.backend import TorchBackend
from orbitquant.kernels.candidates import Candidates
from orbitquant.kernels.draw import Draw
from orbitquant.kernels.extensions import Unavailable
from orbitquant.kernels.matmul import Matmul
from orbitquant.kernels.self_test import checked_backend, remembered_failure, step_failure, step_mismatch
from tests.emulator.backend import emulated_backend


@pytest.fixture(autouse=True)
def verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("ORBITQUANT_CACHE", str(tmp_path))
    return tmp_path / "self-test"


def python(code):
    return [sys.executable, "-S", "-c", f"import os, sys, time; {code}"]


PASSES, FAILS = python("pass"), python("print('a warning', file=sys.stderr); sys.exit('wrong sums')")


def test_the_kernels_pass(kernels):
    assert step_mismatch(kernels) is None


def test_the_kernels_pass_without_a_graph(kernels):
    assert step_mismatch(kernels, graph=False) is None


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
    class Faulty(TorchBackend):
        def record(self, ops):
            return super().record([damage(op) if isinstance(op, kind) else op for op in ops])

    assert named in step_mismatch(Faulty(torch.device("cpu"), torch.float64))


def test_a_verdict_is_kept_for_its_own_setup(verdicts):
    assert remembered_failure(["build", "GPU"], PASSES) is None
    assert remembered_failure(["build", "GPU"], FAILS) is None
    assert remembered_failure(["build", "other GPU"], FAILS) == "the self-test failed: wrong sums"
    assert f"wrong sums (delete {verdicts}" in remembered_failure(["build", "other GPU"], PASSES)
    assert [path.suffix for path in verdicts.iterdir()] == [".json"] * 2


def test_only_a_failure_expires(verdicts):
    remembered_failure(["good"], PASSES), remembered_failure(["bad"], FAILS)
    for path in verdicts.iterdir():
        os.utime(path, (0, time.time() - self_test.FAILURE_KEPT_S - 1))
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
    assert step_failure(torch.device("cuda", 0)) == "not built"
    assert not verdicts.exists()


def test_the_real_child_reports_a_gpu_that_it_cannot_use(monkeypatch, tmp_path):
    (tmp_path / "binary").write_text("a build")
    monkeypatch.setattr(self_test, "load_extension", lambda name: SimpleNamespace(__file__=tmp_path / "binary"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    failure = step_failure(torch.device("cuda", 0))
    assert failure.startswith("the self-test failed") and "cuda" in failure.lower() and "\n" not in failure


def test_failed_kernels_are_refused_and_a_failed_gemm_is_done_without(monkeypatch):
    device = torch.device("cuda", 0)
    monkeypatch.setattr(self_test, "CudaBackend", lambda device: emulated_backend())
    monkeypatch.setattr(self_test, "step_failure", lambda device: "wrong sums")
    with pytest.raises(Unavailable, match="wrong sums"):
        checked_backend(device)

    monkeypatch.setattr(self_test, "step_failure", lambda device: None)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(FallbackWarning, match="Triton cannot be imported"):
        [cause] = checked_backend(device).fallbacks
    assert cause.startswith("many-row products run as BF16")


@pytest.mark.gpu
def test_this_gpu_passes(verdicts):
    assert checked_backend(torch.device("cuda")).fallbacks == ()
    assert len(list(verdicts.iterdir())) == 2
