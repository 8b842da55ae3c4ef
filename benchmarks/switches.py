"""Decode speed with one switch changed at a time, interleaved."""

from dataclasses import replace
from typing import Any

from benchmarks import contenders, harness, models
from orbitquant.runtime.support.options import LoadOptions


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--model", default="llama-3.2-1b", help=f"{', '.join(models.SHAPES)}, a folder or a hub id")
    flags.add_argument("--positions", type=int, default=512, help="tokens in the cache")
    flags.add_argument("--new", type=int, default=64, help="decode steps in a turn")
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    options = LoadOptions(kv="int8", backend=backend, max_length=arguments.positions + arguments.new + 1)
    default = models.load(arguments.model, options)

    selects = default.placed.selects_logits
    changes: dict[str, dict[str, Any]] = {
        "--no-graph": dict(graph=False),
        "--no-fuse-rms-quant": dict(fuse_rms_quant=False),
        "--kv bf16": dict(kv="bf16"),
        "--attention subwarp": dict(attention="subwarp"),
        "--full-head" if selects else "--selected-head": dict(full_head=selects),
    }
    span = arguments.positions, arguments.new
    field = {
        "--kv int8": contenders.ours_after(default, *span),
        "--no-captured-sampling": contenders.ours_after(default, *span, capture_sampling=False),
    }
    for name, change in changes.items():
        field[name] = contenders.ours_after(models.load(arguments.model, replace(options, **change)), *span)
    results = harness.interleaved(field, arguments.runs)
    base = results["--kv int8"]["decode/s"]
    rows = [
        {"switch": name, **figures, "relative speed": figures["decode/s"] / base} for name, figures in results.items()
    ]
    report.table("Switches", rows)
    report.finish()


if __name__ == "__main__":
    main()
