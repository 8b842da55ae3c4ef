"""Builds for this machine's GPU, tests and measures everything that needs one, and writes one JSON report.

It takes under 10 minutes and no network. Every stage is a child process with a deadline, so a kernel that hangs or
ends its CUDA context costs one stage. Exit status: 0 passed, 1 failed, 2 could not start.
"""

import argparse
import importlib.util
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tools import gpu_summaries as summaries
from tools.stages import ROOT, Json, Phase, Stage, read_test_results, run_phases

NEEDED_MODULES = ("torch", "transformers", "typer", "setuptools", "pybind11", "pytest", "hypothesis")

SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
# Between them these launch every kernel, on inputs small enough for racecheck.
SANITIZED_TESTS = (
    "tests/cuda/test_self_test.py::test_the_kernels_pass_without_a_graph",
    "tests/cuda/test_program.py::test_fused_equals_unfused_in_every_format",
    "tests/cuda/test_attention.py::test_a_step_has_the_cpus_bits",
    "tests/cuda/test_attention.py::test_a_prompt_has_the_cpus_bits",
)
_WORKER_BYTES = 8 << 30  # The GPU memory for each of pytest's workers. The largest test takes over 4 GB.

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


@dataclass(frozen=True)
class _Sizes:
    """What the benchmarks run on."""

    llama: str
    yue2: str
    yue2_prompt: int
    new_tokens: int
    longest_context: int
    song_s: float
    tuning_cases: tuple[str, ...]  # Each is a model and its context, as MODEL:POSITIONS.
    breakdown_cases: tuple[str, ...]
    common_flags: tuple[str, ...] = ()
    attention_flags: tuple[str, ...] = ()
    long_context_flags: tuple[str, ...] = ()
    long_steps_flags: tuple[str, ...] = ()


_REAL_SIZES = _Sizes(
    llama="llama-3.2-1b",
    yue2="yue2-3b",
    yue2_prompt=4096,
    new_tokens=128,
    longest_context=32000,
    song_s=180,
    tuning_cases=("llama-3.2-1b:128", "yue2-3b:4096"),
    breakdown_cases=("llama-3.2-1b:128", "yue2-3b:4096", "llama-3.2-1b:32000"),
)
_TINY_SIZES = _Sizes(
    llama="tiny",
    yue2="tiny",
    yue2_prompt=64,
    new_tokens=4,
    longest_context=32,
    song_s=0.2,
    tuning_cases=("tiny:16",),
    breakdown_cases=("tiny:16",),
    common_flags=("--runs", "1", "--sweep-mb", "1"),
    attention_flags=("--model", "tiny", "--rows", "1"),
    long_context_flags=("--models", "tiny", "--new", "2"),
    long_steps_flags=("--models", "tiny", "--positions", "2", "8", "--new", "2"),
)


class Refusal(Exception):
    """The check cannot start on this machine."""


def describe_machine() -> Json:
    """Returns the GPU's properties, or raises Refusal if the check cannot run here."""
    missing = [name for name in NEEDED_MODULES if not importlib.util.find_spec(name)]
    if missing:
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


def _python_module(*arguments: object) -> list[str]:
    return [sys.executable, "-m", *map(str, arguments)]


def _own_cache(folder: Path) -> dict[str, str]:
    """The variable that gives the stages an empty cache, so that the self-test runs, and then only once."""
    return {"ORBITQUANT_CACHE": str(folder / "cache")}


def _pytest_stage(name: str, folder: Path, *arguments: str, under: Sequence[str] = (), **variables: str) -> Stage:
    """A stage that runs GPU tests. `under` is a command that wraps pytest."""
    junit = folder / f"{name}.xml"
    command = _python_module("pytest", "-v", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={junit}")
    command += ["-p", "tests.cuda.absent_extras", "--continue-on-collection-errors", "-m", "gpu and not hub"]
    return Stage(name, [*under, *command, *arguments], variables, lambda _: read_test_results(junit))


def _sanitizer_stage(tool: str, folder: Path) -> Stage:
    options = ["--kernel-name", "kns=orbitquant", "--report-api-errors", "no", "--error-exitcode", "1"]
    sanitizer = ["compute-sanitizer", "--tool", tool, *options]
    # Within one of torch's cached blocks, a read past a tensor's end would go unseen.
    return _pytest_stage(tool, folder, *SANITIZED_TESTS, under=sanitizer, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def _correctness_phases(machine: Json, folder: Path, *, tiny: bool) -> list[Phase]:
    """The build, the tests, and the commands as a user runs them."""
    targets = {"ORBITQUANT_CUDA_ARCHS": str(machine["architecture"])}
    build = Stage("build", [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], targets, essential=True)
    write_models = _python_module("benchmarks.folders", folder)
    if tiny:
        write_models.append("--tiny")

    cores = len(os.sched_getaffinity(0))
    workers = min(cores // 2, machine["memory_bytes"] // _WORKER_BYTES, 6)
    test_arguments = ["tests", "--ignore=tests/cuda/test_ptx.py"]
    if workers > 1 and importlib.util.find_spec("xdist"):
        test_arguments.append(f"--numprocesses={workers}")
    sanitizers = [_sanitizer_stage(tool, folder) for tool in SANITIZER_TOOLS]

    generate = _python_module("orbitquant", "generate", "--model", folder / "text", "--fast", "--kv", "int8", "--json")
    generate += ["--prompt", "Why is the sky blue?", "--seed", "0", "--ignore-eos", "--max-new-tokens", "256"]
    main_job = Stage("main-job", generate, _own_cache(folder), summaries.main_job)
    quantize = _python_module("orbitquant", "quantize", "--model", folder / "YuE2-3B", "--output", folder / "song")
    quantize_song = Stage("quantize-song", [*quantize, "--calibration", "none"], _own_cache(folder))
    return [
        Phase(110, [build, Stage("models", write_models)]),
        Phase(130, [_pytest_stage("ptx", folder, "tests/cuda/test_ptx.py")]),
        Phase(275, [_pytest_stage("tests", folder, *test_arguments), *sanitizers]),
        Phase(325, [main_job, quantize_song]),
    ]


def _benchmark_phases(folder: Path, sizes: _Sizes) -> list[Phase]:
    """Each benchmark has a phase to itself, so that nothing disturbs its timings."""

    def phase(
        deadline_s: int, name: str, summarize: Callable[[Json], list[str]], module: str, *arguments: object
    ) -> Phase:
        report = folder / f"{name}.json"

        def results(_: str) -> Json:
            tables = json.loads(report.read_text())["tables"]
            return {"summary": summarize(tables), "tables": tables} | summaries.wrong_results(tables)

        flags = ("--device", "cuda", "--json", report, *sizes.common_flags)
        command = _python_module(f"benchmarks.{module}", *arguments, *flags)
        return Phase(deadline_s, [Stage(name, command, _own_cache(folder), results)])

    decode = ("end_to_end", "--long", 0, "--new", sizes.new_tokens, "--runs", 3, "--no-transformers")
    longest = ("--positions", sizes.longest_context)
    return [
        phase(345, "llama", summaries.llama, *decode, "--model", sizes.llama),
        phase(360, "attention", summaries.attention, "attention", *longest, *sizes.attention_flags),
        phase(440, "long-context", summaries.long_context, "long_context", *longest, *sizes.long_context_flags),
        phase(465, "long-steps", summaries.long_steps, "long_steps", "--runs", 1, *sizes.long_steps_flags),
        phase(485, "yue2", summaries.yue2, *decode, "--model", sizes.yue2, "--prompt", sizes.yue2_prompt),
        phase(495, "gemv", summaries.gemv, "kernels", "--model", sizes.llama, "--only", "gemv"),
        phase(515, "breakdown", summaries.breakdown, "breakdown", "--cases", *sizes.breakdown_cases),
        phase(550, "tuning", summaries.tuning, "tuning", "--cases", *sizes.tuning_cases, "--new", sizes.new_tokens),
        phase(592, "song", summaries.song, "song", "--model", folder / "song", "--seconds", sizes.song_s),
    ]


def plan(machine: Json, folder: Path, *, tiny: bool = False) -> list[Phase]:
    """All phases of the check, in order. `folder` takes the stages' own files."""
    sizes = _TINY_SIZES if tiny else _REAL_SIZES
    return [*_correctness_phases(machine, folder, tiny=tiny), *_benchmark_phases(folder, sizes)]


def select(phases: Sequence[Phase], names: Sequence[str]) -> list[Phase]:
    """Keeps only the named stages, and gives each all the time that is left."""
    known = [stage.name for phase in phases for stage in phase.stages]
    for name in names:
        if name not in known:
            raise Refusal(f"there is no stage named {name}; the stages are {', '.join(known)}")
    kept = ([stage for stage in phase.stages if stage.name in names] for phase in phases)
    return [Phase(phases[-1].deadline_s, stages) for stages in kept if stages]


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the check, and returns the exit status."""
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "gpu-check.json", help="where the report goes")
    parser.add_argument("--only", nargs="+", metavar="STAGE", help="run just these stages")
    parser.add_argument("--tiny", action="store_true", help="rehearse on tiny models, whose times mean nothing")
    options = parser.parse_args(arguments)
    sources = runpy.run_path(str(ROOT / "kernels/source_hash.py"))["source_hashes"](ROOT, "_cuda")
    with tempfile.TemporaryDirectory() as folder:
        try:
            machine = describe_machine()
            phases = plan(machine, Path(folder), tiny=options.tiny)
            if options.only:
                phases = select(phases, options.only)
            options.output.touch()
        except (Refusal, OSError) as error:
            print(f"error: {error}.", file=sys.stderr)
            return 2
        passed = run_phases(phases, {"machine": machine, "sources": sources}, options.output, began)
    print(f"{'Passed' if passed else 'FAILED'} on the {machine['gpu']}; the report is {options.output}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
