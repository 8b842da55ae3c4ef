"""How long a user waits for the command: its help, a cached model's first token, and first use on busy cores."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

from benchmarks import harness

COMMAND = sys.executable, "-m", "orbitquant"


def until_output(*command: str) -> harness.Figures:
    """The time until a command prints its first byte, or ends."""
    began = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        os.read(process.stdout.fileno(), 1)
        seconds = time.perf_counter() - began
        _, errors = process.communicate()
    if process.returncode:
        raise SystemExit(errors.decode())
    return {"s": seconds}


def until_exit(*command: str, **environment: str) -> harness.Figures:
    """The time that a command takes, with these further variables."""
    began = time.perf_counter()
    subprocess.run(command, env=os.environ | environment, capture_output=True, check=True)
    return {"s": time.perf_counter() - began}


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    """Keeps every core busy with another process for the block."""
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def first_use(model: str, threads: int) -> harness.Figures:
    """The time of a load with an empty cache. It goes through Python, which lacks the command's own set-up."""
    code = f"import torch, orbitquant; orbitquant.load({model!r}, threads={threads}, device='cpu')"
    with tempfile.TemporaryDirectory() as cache:
        return until_exit(sys.executable, "-c", code, ORBITQUANT_CACHE=cache)


def with_ratios(figures: dict[str, harness.Figures]) -> list[harness.Row]:
    """A row for each time, with its ratio to the first."""
    first = next(iter(figures.values()))["s"]
    return [{"what": name, **each, "against the first": each["s"] / first} for name, each in figures.items()]


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="for the first token")
    flags.add_argument("--small", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for first use; empty to skip")
    arguments = flags.parse_args(argv)
    report = harness.Report(arguments, harness.native_backend(arguments))
    generate = "generate", "Why is the sky blue?", "--model", arguments.model, "--kv", "int8", "--max-new-tokens", "4"
    starts = {
        "import torch": partial(until_exit, sys.executable, "-c", "import torch"),
        "--help": partial(until_exit, *COMMAND, "--help"),
        "first token": partial(until_output, *COMMAND, *generate, "--device", arguments.device),
    }
    report.table("Starting", with_ratios(harness.interleaved(starts, arguments.runs)))
    if arguments.small:
        with busy_cores():
            times = {f"{count} thread(s)": first_use(arguments.small, count) for count in (1, arguments.threads)}
        report.table("First use, with every core busy", with_ratios(times))
    report.finish()


if __name__ == "__main__":
    main()
