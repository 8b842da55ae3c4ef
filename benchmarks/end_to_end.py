"""Prefill and decode speed beside the peers, at short and long context, as a share of the memory's bandwidth."""

import argparse
from pathlib import Path

from benchmarks import contenders, harness, models, peers
from benchmarks.contenders import Contender
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.text.model import TextModel


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--model", default="llama-3.2-1b", help=f"{', '.join(models.SHAPES)}, a folder or a hub id")
    flags.add_argument("--gguf", type=Path, nargs="*", default=[], help="the same model, for llama.cpp")
    flags.add_argument("--llama-bench", type=Path, nargs="*", default=[], help="that program, of llama.cpp or of forks")
    flags.add_argument("--bf16", action=argparse.BooleanOptionalAction, default=True, help="also time the BF16 peers")
    flags.add_argument("--transformers", action=argparse.BooleanOptionalAction, default=True, help="as one of them")
    flags.add_argument("--prompt", type=int, default=128, help="tokens of the short prompt")
    flags.add_argument("--long", type=int, default=4096, help="tokens of the long prompt; 0 leaves it out")
    flags.add_argument("--new", type=int, default=64, help="decode steps in a turn")
    arguments = flags.parse_args(argv)
    if bool(arguments.gguf) != bool(arguments.llama_bench):
        flags.error("--gguf and --llama-bench go together")
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    device = backend.device
    new = arguments.new
    length = max(arguments.prompt, arguments.long) + new + 1
    model = models.load(arguments.model, LoadOptions(kv="int8", backend=backend, max_length=length))

    def llama_cpp(prompt: int) -> dict[str, Contender]:
        return peers.fastest_settings(arguments.llama_bench, arguments.gguf, arguments.threads, prompt, new)

    negative = models.prompt(arguments.prompt)[::-1]
    field = {
        "orbitquant": contenders.ours(model, arguments.prompt, new),
        "orbitquant, guided": contenders.ours(model, arguments.prompt, new, negative_prompt=negative, cfg_scale=1.5),
        **llama_cpp(arguments.prompt),
    }
    if arguments.bf16:
        unquantized = models.load(
            arguments.model, LoadOptions(recipe="none", backend="torch", device=str(device), max_length=length)
        )
        name = "torch BF16, CUDA graph" if device.type == "cuda" else "torch BF16"
        field[name] = contenders.ours(unquantized, arguments.prompt, new)
    if arguments.bf16 and arguments.transformers:
        field["Transformers BF16"] = contenders.transformers(arguments.model, device, arguments.prompt, new)
    report.table("Short context", race(field, model, arguments.prompt + new // 2, arguments))
    if arguments.long:
        field = {
            "orbitquant": contenders.ours(model, arguments.long, new),
            **llama_cpp(arguments.long),
        }
        report.table("Long context", race(field, model, arguments.long + new // 2, arguments))
    report.finish()


def race(
    field: dict[str, Contender], model: TextModel, positions: int, arguments: argparse.Namespace
) -> list[harness.Row]:
    """Has the contenders take turns, and returns a row for each. Our lead is our rate divided by a contender's."""
    device = model.network.backend.device
    field = {name: contenders.with_gpu_readings(turn, device) for name, turn in field.items()}
    probe = harness.bandwidth_probe(model.network.backend, arguments.sweep_mb)
    results = harness.interleaved(field | {"reading": probe}, arguments.runs)
    ours = results["orbitquant"]
    bandwidth = results.pop("reading")["GB/s"]
    for name, figures in results.items():
        for stage in ("prefill", "decode"):
            rate = f"{stage}/s"
            if name != "orbitquant" and rate in ours:
                figures |= {f"our {stage} lead": ours[rate] / figures[rate]}
    read = models.step_bytes(model, positions) * ours["decode/s"] / 1e9
    ours |= {"us/token": 1e6 / ours["decode/s"], "GB/s": read, "share of bandwidth": read / bandwidth}
    rows = [{"contender": name, **figures} for name, figures in results.items()]
    return [*rows, {"contender": "reading memory", "GB/s": bandwidth}]


if __name__ == "__main__":
    main()
