"""Decode speed on all threads against that on fewer, while other processes keep some of the cores busy."""

import contextlib
import subprocess
import sys

from benchmarks import contenders, harness, models
from orbitquant.runtime.support.options import LoadOptions


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a shape, a folder or a hub id")
    flags.add_argument("--busy", type=int, nargs="+", default=[0, 1, 2], help="numbers of other busy processes")
    flags.add_argument("--new", type=int, default=256, help="decode steps in a turn")
    arguments = flags.parse_args(argv)
    report = harness.Report(arguments, harness.native_backend(arguments))
    loaded = {
        count: models.load(arguments.model, LoadOptions(kv="int8", device="cpu", threads=count))
        for count in sorted({1, max(1, arguments.threads // 2), arguments.threads})
    }
    field = {f"{count} threads": contenders.ours_after(model, 16, arguments.new) for count, model in loaded.items()}
    rows = []
    for busy in arguments.busy:
        with contextlib.ExitStack() as stack:
            for _ in range(busy):
                stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
            rates = {name: figures["decode/s"] for name, figures in harness.interleaved(field, arguments.runs).items()}
        share = rates[f"{arguments.threads} threads"] / max(rates.values())
        rows.append({"busy processes": busy, **rates, "all threads against the best": share})
    report.table("Shared cores", rows)
    report.finish()


if __name__ == "__main__":
    main()
