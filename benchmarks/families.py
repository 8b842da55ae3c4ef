"""The bytes that decode moves each second, with experts and with recurrent layers, against a dense model's."""

from benchmarks import contenders, harness, models
from orbitquant.runtime.support.options import LoadOptions

# Each shape, and a dense one with as many active weights.
PAIRS = (
    "granite-1b-a400m:granite-active",
    "qwen3-30b-a3b-part:qwen3-active-part",
    "gpt-oss-20b-part:gpt-oss-active-part",
    "qwen3.5-4b-part:qwen3.5-dense-part",
    "qwen4-35b-a3b-part:qwen4-active-part",
)


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--pairs", nargs="+", default=PAIRS, help="each as MODEL:DENSE_MODEL")
    flags.add_argument("--prompt", type=int, default=128, help="tokens of the prompt")
    flags.add_argument("--new", type=int, default=48, help="decode steps in a turn")
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    options = LoadOptions(kv="int8", backend=backend, max_length=arguments.prompt + arguments.new + 1)
    rows = []
    for pair in arguments.pairs:
        loaded = {name: models.load(name, options) for name in pair.split(":")}
        field = {
            name: contenders.ours(model, arguments.prompt, arguments.new, temperature=2)
            for name, model in loaded.items()
        }
        results = harness.interleaved(field, arguments.runs)
        for name, model in loaded.items():
            step_bytes = models.step_bytes(model, arguments.prompt + arguments.new // 2)
            results[name] |= {"MB a step": step_bytes / 1e6, "GB/s": step_bytes * results[name]["decode/s"] / 1e9}
            model.close()
        dense = results[pair.partition(":")[2]]["GB/s"]
        rows += [{"model": name, **figures, "share": figures["GB/s"] / dense} for name, figures in results.items()]
    report.table("Families", rows)
    report.finish()


if __name__ == "__main__":
    main()
