"""The time of a decode step behind a long prompt, against that behind a short one."""

import argparse

from benchmarks import contenders, harness, models
from orbitquant.kernels.backend import Backend
from orbitquant.runtime.support.options import LoadOptions


def measure(name: str, backend: Backend, arguments: argparse.Namespace) -> list[harness.Row]:
    max_length = max(arguments.positions) + arguments.new + 1
    with models.load(name, LoadOptions(kv=arguments.kv, backend=backend, max_length=max_length)) as model:
        field = {str(each): contenders.ours_after(model, each, arguments.new) for each in arguments.positions}
        results = harness.interleaved(field, arguments.runs)
    step_ms = {each: 1000 / results[str(each)]["decode/s"] for each in arguments.positions}
    shortest_ms = step_ms[min(step_ms)]
    return [
        {"model": name, "positions": positions, "ms a step": own_ms, "against the shortest": own_ms / shortest_ms}
        for positions, own_ms in step_ms.items()
    ]


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--models", nargs="+", default=["qwen4-35b-a3b-part"], help="shapes, folders or hub ids")
    flags.add_argument("--positions", nargs="+", type=int, default=[2000, 32000], help="tokens of each prompt")
    flags.add_argument("--kv", choices=["int8", "bf16"], default="int8", help="the cache's type")
    flags.add_argument("--new", type=int, default=32, help="decode steps in a turn")
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    report.table("Long steps", [row for name in arguments.models for row in measure(name, backend, arguments)])
    report.finish()


if __name__ == "__main__":
    main()
