"""llama.cpp and its forks as contenders, through any build of their program llama-bench."""

import json
import subprocess
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from benchmarks.contenders import Contender
from benchmarks.harness import Figures

# A quantized cache needs flash attention.
_SETTINGS = {
    "plain attention": "-fa 0",
    "flash attention": "-fa 1",
    "flash attention, q8_0": "-fa 1 -ctk q8_0 -ctv q8_0",
}


def fastest_settings(
    programs: Sequence[Path], files: Sequence[Path], threads: int, prompt: int, new: int
) -> dict[str, Contender]:
    """Tries every program, file and setting once, and keeps the fastest at prefill and the fastest at decode."""
    field: dict[str, Contender] = {
        f"{program}, {file.stem}, {name}": partial(_turn, program, file, flags.split(), threads, prompt, new)
        for program in programs
        for file in files
        for name, flags in _SETTINGS.items()
    }
    trials = {name: turn() for name, turn in field.items()}
    winners = {max(trials, key=lambda name: trials[name][key]) for key in ("prefill/s", "decode/s") if trials}
    return {name: field[name] for name in sorted(winners)}


@cache
def _usage(program: Path) -> str:
    return subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout


def _turn(program: Path, file: Path, flags: Sequence[str], threads: int, prompt: int, new: int) -> Figures:
    """Times forward passes only: a prefill, and then decode steps behind such a prompt."""

    # ik_llama.cpp repacks its weights only when it is asked to, and has another name for decoding behind a prompt.
    if "--run-time-repack" in _usage(program):
        flags = [*flags, "-rtr", "1"]
    if "--n-depth" in _usage(program):
        behind = ["-n", new, "-d", prompt]
    else:
        behind = ["-n", 0, "-gp", f"{prompt},{new}"]

    def rate(*test: object) -> float:
        command = [program, "-m", file, "-t", threads, "-r", 1, "-o", "json", *flags, *test]
        run = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if run.returncode:
            raise SystemExit(f"{program} did not run {file}: {run.stderr[-500:]}")
        return float(json.loads(run.stdout[run.stdout.index("[\n") :])[0]["avg_ts"])

    return {"prefill/s": rate("-p", prompt, "-n", 0), "decode/s": rate("-p", 0, *behind)}
