"""`make gpu-check` gets one try on a borrowed GPU, so its report must survive whatever the stages do."""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from tests import pretend_gpu
from tests.emulator.build import ROOT
from tools import gpu_check, gpu_summaries, stages
from tools.stages import Phase, Stage

MACHINE = {"gpu": "H100", "architecture": 90, "memory_bytes": 80 << 30}

MEASUREMENTS = [
    "main-job",
    "quantize-song",
    "llama",
    "attention",
    "long-context",
    "long-steps",
    "yue2",
    "gemv",
    "breakdown",
    "tuning",
    "song",
]

SAMPLE_TESTS = """
import pytest
pytestmark = pytest.mark.gpu
def test_good(): pass
def test_bad(): assert 1 == 2, "wrong sums"
def test_absent(): pytest.skip("no such thing")
"""


def python(name, code, **options):
    return Stage(name, [sys.executable, "-S", "-c", f"import os, sys, time; {code}"], **options)


def report_of(tmp_path, *phases):
    passed = gpu_check.run_phases(phases, {"machine": MACHINE}, tmp_path / "report.json", time.monotonic())
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["passed"] == passed and report["machine"] == MACHINE
    return report


def statuses(report):
    return {name: stage["status"] for name, stage in report["stages"].items()}


def planned(tmp_path):
    return {stage.name: stage for phase in gpu_check.plan(MACHINE, tmp_path) for stage in phase.stages}


def test_without_a_gpu_it_refuses_in_one_line(tmp_path):
    command = [sys.executable, "-m", "tools.gpu_check", "--output", tmp_path / "report.json"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 2 and re.fullmatch(r"error: torch \S+ sees no CUDA device; .*\n", result.stderr)
    assert not (tmp_path / "report.json").exists()


@pytest.mark.parametrize(
    ("modules", "architecture", "cause"),
    [(("json", "not_installed"), 90, "lacks not_installed"), ((), 75, "need sm_80"), ((), 90, "nvcc is not")],
)
def test_what_the_machine_lacks_is_named(monkeypatch, capsys, modules, architecture, cause):
    monkeypatch.setattr(gpu_check, "NEEDED_MODULES", modules)
    monkeypatch.setattr(gpu_check, "DESCRIBE_GPU", f"print({json.dumps(MACHINE | {'architecture': architecture})!r})")
    monkeypatch.setenv("PATH", "")
    assert gpu_check.main([]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("code", "exit_status"), [("pass", 0), ("sys.exit(1)", 1)])
def test_the_exit_status_follows_the_report(monkeypatch, tmp_path, code, exit_status):
    monkeypatch.setattr(gpu_check, "describe_machine", lambda: MACHINE)
    monkeypatch.setattr(gpu_check, "plan", lambda machine, folder, tiny: [Phase(60, [python("only", code)])])
    assert gpu_check.main(["--output", str(tmp_path / "report.json")]) == exit_status
    assert "kernel-source/sampler:" in json.loads((tmp_path / "report.json").read_text())["sources"]


def test_a_hang_a_crash_or_a_missing_result_costs_one_stage(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "GRACE_S", 0.1)
    hangs = python("hangs", "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)")
    crashes = python("crashes", "print('========= Invalid read', flush=True); os.kill(os.getpid(), 9)")
    silent = python("silent", "pass", results=lambda _: json.loads((tmp_path / "absent").read_text()))
    last = python("last", "pass", results=lambda _: {"so_far": json.loads((tmp_path / "report.json").read_text())})
    report = report_of(tmp_path, Phase(0.5, [hangs]), Phase(60, [crashes, silent]), Phase(60, [last]))

    expected = {"hangs": "timed out", "crashes": "failed", "silent": "failed"}
    assert not report["passed"] and statuses(report) == expected | {"last": "passed"}
    assert statuses(report["stages"]["last"]["so_far"]) == expected | {"last": "not run"}
    assert report["stages"]["crashes"]["findings"] == ["========= Invalid read"]


def test_nothing_runs_after_a_failed_build(tmp_path):
    build = Phase(60, [python("build", "sys.exit('a compiler error')", essential=True)])
    report = report_of(tmp_path, build, Phase(60, [python("tests", "pass")]))
    assert statuses(report) == {"build": "failed", "tests": "not run"}
    assert report["stages"]["build"]["output"] == ["a compiler error"]


def test_a_sanitizer_that_cannot_run_is_skipped(tmp_path):
    both = [Stage("absent", ["/no/such/sanitizer"]), python("unable", "sys.exit('Error: Device not supported')")]
    report = report_of(tmp_path, Phase(60, both))
    assert report["passed"] and statuses(report) == {"absent": "skipped", "unable": "skipped"}


@pytest.mark.parametrize(
    ("selection", "status", "passed"), [("test_", "failed", 1), ("not bad", "passed", 1), ("absent", "failed", 0)]
)
def test_tests_are_counted_and_skipping_all_is_no_pass(tmp_path, selection, status, passed):
    (tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    stage = planned(tmp_path)["ptx"]
    command = [*stage.command[:-1], str(tmp_path / "test_sample.py"), "-k", selection]
    stage = replace(stage, command=command, variables={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    outcome = report_of(tmp_path, Phase(60, [stage]))["stages"]["ptx"]
    assert (outcome["status"], outcome["passed_tests"]) == (status, passed)
    assert list(outcome["skipped_tests"].values()) == ["no such thing"]
    assert ["wrong sums" in text for text in outcome["failed_tests"].values()] == [True] * (selection == "test_")


@pytest.mark.parametrize("importer", ["conftest.py", "test_other.py"])
@pytest.mark.parametrize(
    ("module", "status"), [("soundfile", "passed"), ("triton", "failed"), ("orbitquant.misspelled", "failed")]
)
def test_an_absent_extra_skips_its_tests_and_no_other_import_error_does(tmp_path, importer, module, status):
    (tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    (tmp_path / "songs").mkdir()
    (tmp_path / "songs" / importer).write_text(f'raise ModuleNotFoundError("No module named {module!r}")')
    stage = planned(tmp_path)["ptx"]
    command = [*stage.command[:-1], str(tmp_path), "-k", "test_good"]
    stage = replace(stage, command=command, variables={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    outcome = report_of(tmp_path, Phase(60, [stage]))["stages"]["ptx"]
    assert (outcome["status"], outcome["passed_tests"]) == (status, 1)
    assert ["needs soundfile" in text for text in outcome["skipped_tests"].values()] == [True] * (status == "passed")


def test_the_plan_fits_10_minutes_and_names_tests_that_exist(tmp_path):
    assert gpu_check.plan(MACHINE, tmp_path)[-1].deadline_s + stages.GRACE_S < 10 * 60
    by_name = planned(tmp_path)
    assert list(by_name) == ["build", "models", "ptx", "tests", "memcheck", "racecheck", "synccheck", *MEASUREMENTS]
    assert by_name["build"].variables == {"ORBITQUANT_CUDA_ARCHS": "90"}
    for path, name in (test.split("::") for test in gpu_check.SANITIZED_TESTS):
        assert f"def {name}(" in (ROOT / path).read_text()


def test_a_main_job_that_falls_back_is_a_failure():
    result = {"backend": "torch", "fallbacks": ["wrong sums"]}
    assert "wrong sums" in gpu_summaries.main_job(f"warning: slow\n{json.dumps(result)}\n")["problem"]


def test_a_model_that_cannot_use_pytorchs_attention_gets_no_verdict():
    row = {"model": "indexed", "decode/s": 9, "prefill/s": 80, "prefill/s with PyTorch's attention": None}
    assert gpu_summaries.long_context({"Long context": [row]}) == ["indexed: decodes 9 tokens a second and prefills 80"]


def test_a_long_context_that_reuse_changes_is_a_failure():
    rows = [{"model": "dense", "reuse is exact": True}, {"model": "hybrid", "reuse is exact": False}]
    assert gpu_summaries.wrong_results({"Long context": rows})["problem"].endswith("the bits of hybrid")
    assert gpu_summaries.wrong_results({"Long context": rows[:1]}) == {}


@pytest.mark.gpu
@pytest.mark.skipif(not pretend_gpu.is_installed(), reason="on a real GPU the check itself does this")
def test_every_measurement_runs_and_is_summarized(tmp_path, capsys):
    status = gpu_check.main(["--output", str(tmp_path / "report.json"), "--tiny", "--only", "models", *MEASUREMENTS])
    assert status == 0, (tmp_path / "report.json").read_text()
    printed = capsys.readouterr().out
    assert printed.count("the aim of") == 9 and "Tuning(" in printed and "of rms_quant+gemv 256 x 128" in printed
