"""Builds for this machine's GPU, checks everything that needs one, and writes one JSON report.

It takes under 8 minutes and no network. Every stage is a child process with a deadline, so a kernel
that hangs or ends its CUDA context costs one stage. Exit status: 0 passed, 1 failed, 2 could not start.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
NEEDED_MODULES = ("torch", "setuptools", "pybind11", "pytest", "hypothesis")
GRACE_S = 5  # For an interrupted pytest to write down what it has.
TAIL_LINES = 60

SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
# Between them these launch every kernel, on inputs small enough for racecheck.
SANITIZED_TESTS = (
    "tests/cuda/test_first_use.py::test_the_kernels_pass_without_a_graph",
    "tests/cuda/test_program.py::test_fused_equals_unfused_in_every_format",
    "tests/cuda/test_attention.py::test_ordered_has_the_bits_of_plain",
)

DESCRIBE_GPU = """
import json, sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no CUDA device")
gpu = torch.cuda.get_device_properties(0)
print(json.dumps({
    "gpu": gpu.name, "architecture": 10 * gpu.major + gpu.minor, "multiprocessors": gpu.multi_processor_count,
    "memory_bytes": gpu.total_memory, "torch": torch.__version__, "python": sys.version.split()[0],
}))
"""

Json = dict[str, Any]


class Refusal(Exception):
    """The check cannot start on this machine."""


@dataclass(frozen=True)
class Stage:
    name: str
    command: Sequence[str]
    variables: dict[str, str] = field(default_factory=dict)
    results: Callable[[], Json] = dict  # Reads what the command wrote. The key "problem" fails the stage.


@dataclass(frozen=True)
class Phase:
    """Stages that run side by side. Deadlines count from the start, so time that a phase leaves goes to the next."""

    deadline_s: float
    stages: Sequence[Stage]
    essential: bool = False  # Nothing later can work without it.


def describe_machine() -> Json:
    if missing := [name for name in NEEDED_MODULES if not importlib.util.find_spec(name)]:
        raise Refusal(f"{sys.executable} lacks {', '.join(missing)}; install that, or run `make gpu-check PYTHON=...`")
    try:
        child = subprocess.run(
            [sys.executable, "-c", DESCRIBE_GPU], capture_output=True, text=True, timeout=90, check=False
        )
    except subprocess.TimeoutExpired:
        raise Refusal("torch did not describe the GPU within 90 s; see whether nvidia-smi works") from None
    if child.returncode:
        cause = (child.stderr.strip().splitlines() or ["torch crashed"])[-1]
        raise Refusal(f"{cause}; this check needs a GPU, and `make test` runs the kernels without one")
    machine: Json = json.loads(child.stdout.splitlines()[-1])
    if machine["architecture"] < 80:
        raise Refusal(f"the {machine['gpu']} is sm_{machine['architecture']}; the kernels need sm_80 or later")
    if not shutil.which("nvcc"):
        raise Refusal("nvcc is not on the PATH; add the CUDA toolkit's bin folder to it")
    return machine


def read_test_results(path: Path) -> Json:
    """From pytest's JUnit file."""
    passed, skipped, failures = 0, {}, {}
    for case in ElementTree.parse(path).iter("testcase"):
        name = f"{case.get('classname')}::{case.get('name')}"
        outcomes = {child.tag: child for child in case}
        if (fault := outcomes.get("failure", outcomes.get("error"))) is not None:
            failures[name] = f"{fault.get('message', '')[:300]}\n...{(fault.text or '')[-700:]}"
        elif "skipped" in outcomes:
            whole_file = outcomes["skipped"].get("message") == "collection skipped"  # Its reason is in the text.
            skipped[name] = outcomes["skipped"].text if whole_file else outcomes["skipped"].get("message")
        elif case.get("name"):  # An interrupted test has none.
            passed += 1
    results: Json = {"passed_tests": passed, "skipped_tests": skipped, "failed_tests": failures}
    return results if passed or failures else results | {"problem": "no test ran"}


def plan(machine: Json, folder: Path) -> list[Phase]:
    """`folder` takes the stages' own files."""

    def tests(name: str, *arguments: str, under: Sequence[str] = (), **variables: str) -> Stage:
        junit = folder / f"{name}.xml"
        command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={junit}"]
        command += ["-p", "tests.cuda.absent_extras", "--continue-on-collection-errors", "-m", "gpu and not hub"]
        command += arguments
        return Stage(name, [*under, *command], variables, lambda: read_test_results(junit))

    def sanitized(tool: str) -> Stage:
        options = ["--kernel-name", "kns=orbitquant", "--report-api-errors", "no", "--error-exitcode", "1"]
        # Within one of torch's cached blocks, a read past a tensor's end would go unseen.
        under = ["compute-sanitizer", "--tool", tool, *options]
        return tests(tool, *SANITIZED_TESTS, under=under, PYTORCH_NO_CUDA_MEMORY_CACHING="1")

    cores = len(os.sched_getaffinity(0))
    workers = min(cores // 2, machine["memory_bytes"] >> 33, 6)  # The largest test takes over 4 GB.
    parallel = [f"--numprocesses={workers}"] if workers > 1 and importlib.util.find_spec("xdist") else []
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    timings = folder / "tuning.json"
    tuning = [sys.executable, "-m", "benchmarks.tuning", "--json", str(timings)]
    return [
        Phase(150, [Stage("build", build, {"ORBITQUANT_CUDA_ARCHS": str(machine["architecture"])})], essential=True),
        Phase(180, [tests("ptx", "tests/cuda/test_ptx.py")]),
        Phase(310, [tests("tests", "tests", "--ignore=tests/cuda/test_ptx.py", *parallel, OMP_NUM_THREADS="2")]),
        Phase(380, [sanitized(tool) for tool in SANITIZER_TOOLS]),
        Phase(465, [Stage("tuning", tuning, results=lambda: {"timings": json.loads(timings.read_text())})]),
    ]


@contextlib.contextmanager
def started(stage: Stage, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """In a process group of its own, which ends with the block: a worker left behind would disturb the timings."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"} | stage.variables
    with log.open("wb") as file:
        child = subprocess.Popen(
            stage.command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            process_group=0,
        )
    try:
        yield child
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, signal.SIGKILL)
            child.wait(1)  # A process that is stuck in the driver outlasts even that.


def wait_until(child: subprocess.Popen[bytes], deadline: float) -> int | None:
    """The exit status, or None if time ran out."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        return child.wait(deadline - time.monotonic())
    os.killpg(child.pid, signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(GRACE_S)
    return None


def run_side_by_side(stages: Sequence[Stage], deadline: float) -> dict[str, Json]:
    began, children = time.monotonic(), []
    outcomes: dict[str, Json] = {}
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as running:
        for stage in stages:
            try:
                children.append((stage, running.enter_context(started(stage, Path(logs, stage.name)))))
            except FileNotFoundError:
                outcomes[stage.name] = {"status": "skipped", "problem": f"{stage.command[0]} is not on the PATH"}
        for stage, child in children:
            outcome = judge(stage, wait_until(child, deadline), Path(logs, stage.name).read_text(errors="replace"))
            outcomes[stage.name] = outcome | {"seconds": round(time.monotonic() - began, 1)}
    return outcomes


def judge(stage: Stage, exit_status: int | None, output: str) -> Json:
    if "Device not supported" in output:  # As under gVisor.
        return {"status": "skipped", "problem": f"{stage.command[0]} does not support this device"}
    try:
        results = stage.results()
    except (OSError, ValueError, ElementTree.ParseError) as error:
        results = {"problem": f"its results cannot be read: {error}"}
    status = "timed out" if exit_status is None else "failed" if exit_status or "problem" in results else "passed"
    outcome = {"status": status, "command": stage.command, **results}
    if status == "passed":
        return outcome
    lines = output.splitlines()
    findings = [line for line in lines if line.startswith("========= ")]  # compute-sanitizer's; the first say most.
    return outcome | {"exit_status": exit_status, "findings": findings[:TAIL_LINES], "output": lines[-TAIL_LINES:]}


def run_phases(phases: Sequence[Phase], header: Json, output: Path, began: float) -> bool:
    """The report is written anew after each phase, so that one exists even if this process is killed."""
    outcomes: dict[str, Json] = {stage.name: {"status": "not run"} for phase in phases for stage in phase.stages}

    def save() -> bool:
        passed = all(outcome["status"] in ("passed", "skipped") for outcome in outcomes.values())
        report = {"passed": passed, "seconds": round(time.monotonic() - began, 1), **header, "stages": outcomes}
        output.write_text(json.dumps(report, indent=1) + "\n")
        return passed

    for phase in phases:
        save()
        finished = run_side_by_side(phase.stages, began + phase.deadline_s)
        outcomes |= finished
        for name, outcome in finished.items():
            print(f"{name:<10} {outcome['status']:<10} {outcome.get('problem', '')}".rstrip(), flush=True)
        if phase.essential and any(outcome["status"] != "passed" for outcome in finished.values()):
            break
    return save()


def main(arguments: Sequence[str] | None = None) -> int:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "gpu-check.json", help="where the report goes")
    output = parser.parse_args(arguments).output
    try:
        machine = describe_machine()
        output.touch()
    except (Refusal, OSError) as error:
        print(f"error: {error}.", file=sys.stderr)
        return 2
    sources = runpy.run_path(str(ROOT / "kernels/source_hash.py"))["source_hashes"](ROOT, "_cuda")
    with tempfile.TemporaryDirectory() as folder:
        passed = run_phases(plan(machine, Path(folder)), {"machine": machine, "sources": sources}, output, began)
    print(f"{'Passed' if passed else 'FAILED'} on the {machine['gpu']}; the report is {output}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
