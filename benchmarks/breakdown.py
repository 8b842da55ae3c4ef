"""A decode step's time on a GPU, kernel by kernel, and how often two blocks of a GEMV share a multiprocessor."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from benchmarks import contenders, harness, models
from orbitquant.kernels.cuda import VARIANTS, CudaBackend
from orbitquant.kernels.matmul import Matmul
from orbitquant.kernels.op import Op
from orbitquant.kernels.trace import LaunchTrace, trace_launches
from orbitquant.runtime.support.options import LoadOptions

_PLACEMENTS = ("default", "release before the wait")  # The variants that differ in where blocks land.


def breakdown(ops: Sequence[Op], traces: Sequence[LaunchTrace]) -> list[harness.Row]:
    """A row for each kernel. A launch is charged the time from the end of the launch before it to its own end.

    The first is charged the gap between two graphs too, which here includes the copying of the trace.
    """
    shapes = (f" {op.weight.rows} x {op.weight.columns}" for op in ops if isinstance(op, Matmul))
    ends = [trace.ended_ns.amax(dim=1) for trace in traces]
    spans = [ends[0][1:] - ends[-1][:-1], *(later - earlier for earlier, later in pairwise(ends))]
    times_us = defaultdict(list)
    sharing = defaultdict(list)
    for trace, span_ns in zip(traces, spans, strict=True):
        name = trace.kernel + (next(shapes) if trace.kernel.endswith("gemv") else "")
        times_us[name].append(float(span_ns.double().mean()) / 1e3)
        sharing[name] += [1 - len(places.unique()) / len(places) for places in trace.multiprocessors]
    total_us = sum(map(sum, times_us.values()))
    return [
        {
            "kernel": name,
            "launches": len(each),
            "us each": fmean(each),
            "us a step": sum(each),
            "share": sum(each) / total_us,
            "blocks on a taken multiprocessor": fmean(sharing[name]) if "gemv" in name else None,
        }
        for name, each in times_us.items()
    ]


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.set_defaults(runs=50)
    models.add_cases_flag(flags)
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    if not isinstance(backend, CudaBackend):
        flags.error("only the CUDA kernels can be traced.")
    report = harness.Report(arguments, backend)
    replays = arguments.runs + 1
    for name, positions in arguments.cases:
        model = models.load(name, LoadOptions(kv="int8", backend=backend))
        for variant in _PLACEMENTS:
            with contenders.step_ops(model, positions, replays + 1) as ops:
                backend.tuning = VARIANTS[variant]
                rows = breakdown(ops, trace_launches(backend, ops, replays))
            report.table(f"{name} at {positions} positions, {variant}", rows)
    report.finish()


if __name__ == "__main__":
    main()
