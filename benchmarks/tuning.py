"""Decode speed on a GPU under each of kernels.cuda.VARIANTS, to choose the defaults."""

from benchmarks import contenders, harness, models
from orbitquant.kernels.cuda import VARIANTS, CudaBackend
from orbitquant.runtime.options import LoadOptions

CASES = {"llama-3.2-1b": 128, "yue2-3b": 4096}  # Shapes, and the positions in their caches.
STEPS = 128


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.set_defaults(runs=3)
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    if not isinstance(backend, CudaBackend):
        flags.error("these variants exist only on a GPU.")
    report = harness.Report(arguments, backend)
    for name, positions in CASES.items():
        model = models.load(name, LoadOptions(kv="int8", backend=backend))
        field = {}
        for variant, tuning in VARIANTS.items():
            backend.tuning = tuning
            field[variant] = contenders.ours_after(model, positions, STEPS)
            field[variant]()  # Records the step, with the tuning that is set now.
        results = harness.interleaved(field, arguments.runs)
        rows = [{"variant": variant, "us/token": 1e6 / figures["decode/s"]} for variant, figures in results.items()]
        report.table(f"{name} at {positions} positions", rows)
    report.finish()


if __name__ == "__main__":
    main()
