"""The runtime fits itself to the machine, and says when it cannot."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

import orbitquant
from orbitquant import FallbackWarning, InputError
from orbitquant.kernels import cpu, extensions, host
from orbitquant.kernels.extensions import Unavailable
from orbitquant.runtime.store import placement
from orbitquant.runtime.support.options import LoadOptions


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", textwrap.dedent(code), *arguments], check=True, timeout=240)


@pytest.mark.parametrize("ceiling", cpu.INSTRUCTION_SETS)
def test_hidden_instructions_are_not_used(tiny, monkeypatch, ceiling):
    monkeypatch.setenv("ORBITQUANT_CPU", ceiling)
    model = orbitquant.load(tiny(), device="cpu", calibration="none")
    assert model.network.backend.instruction_set in cpu.INSTRUCTION_SETS[cpu.INSTRUCTION_SETS.index(ceiling) :]
    assert model.generate([5], max_new_tokens=3).fallbacks == []


def test_a_missing_extension_falls_back_with_one_warning(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbitquant._cpu", None)
    with pytest.warns(FallbackWarning, match="_cpu was not built") as warned:
        result = orbitquant.load(tiny(), device="cpu").generate([5], max_new_tokens=3)
    assert (len(warned), result.backend, len(result.fallbacks)) == (1, "torch", 1)
    with pytest.raises(InputError, match="_cpu was not built"):
        orbitquant.load(tiny(), device="cpu", backend="native")


def test_a_shape_without_a_kernel_falls_back(tiny):
    with pytest.warns(FallbackWarning, match="head size 24"):
        assert orbitquant.load(tiny(head_dim=24)).generate([5], max_new_tokens=3).backend == "torch"


def test_a_gpu_that_the_build_lacks_falls_back(monkeypatch):
    def refuse(device):
        raise Unavailable("no kernel image for sm_75")

    monkeypatch.setattr(placement, "choose_device", lambda name: torch.device("cuda", 0))
    monkeypatch.setattr(placement, "checked_backend", refuse)
    placed = placement.place(LoadOptions(), [])
    assert (placed.backend.name, placed.fallbacks) == ("torch", ("no kernel image for sm_75",))


def test_the_extension_links_no_torch_so_any_version_serves():
    with open(extensions.load_extension("_cpu").__file__, "rb") as binary:
        content = binary.read()
    assert b"libstdc++" in content and b"libtorch" not in content and b"libc10" not in content


@pytest.mark.parametrize(
    "files, mask, expected",
    [
        ({"cpu.max": "200000 100000"}, 64, 2),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 64, 2),
        ({"cpu.max": "50000 100000"}, 64, 1),
        ({"cpu.max": "max 100000"}, 1, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6, 6),
    ],
)
def test_default_threads_stay_within_quota_and_mask(tmp_path, monkeypatch, files, mask, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(5000, 5000 + mask)))
    assert host.default_threads(tmp_path) == expected


def test_importing_starts_nothing_and_a_forked_child_generates(tiny):
    code = """
        import os, sys, torch
        threads = len(os.listdir("/proc/self/task"))
        import orbitquant
        assert len(os.listdir("/proc/self/task")) == threads and not torch.cuda.is_initialized()

        def in_child(work):
            if (child := os.fork()) == 0:
                os._exit(0 if work() else 1)
            assert os.waitpid(child, 0)[1] == 0

        load = lambda: orbitquant.load(sys.argv[1], device="cpu", threads=2)
        tokens = lambda model: model.generate([5, 6], seed=0, max_new_tokens=9, ignore_eos=True).token_ids
        in_child(lambda: tokens(load()))
        expected = tokens(model := load())
        in_child(lambda: tokens(model) == expected)
    """
    assert run_python(code, tiny()).returncode == 0
