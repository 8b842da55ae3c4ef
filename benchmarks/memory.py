"""Peak memory of loading a model and generating, above the imported libraries, against its weights and cache."""

import importlib
import re
from pathlib import Path

import torch

from benchmarks import harness, models
from orbitquant.runtime.families import describe
from orbitquant.runtime.support.options import LoadOptions


def library_bytes() -> int:
    """The resident part of the shared libraries that this process has mapped."""
    mappings = Path("/proc/self/smaps").read_text()
    sizes_kb = re.findall(r"\.so[.\d]*\n(?:.+\n)+?Rss: +(\d+) kB", mappings)
    return 1024 * sum(map(int, sizes_kb))


def measure(name: str, options: LoadOptions, prompt_tokens: int, new_tokens: int) -> harness.Row:
    """Loads a model, generates, and returns the peak. Run it in a fresh process.

    Libraries' code is paged in from their files as it first runs, so it is counted apart.
    """
    for library in ("huggingface_hub._snapshot_download", "transformers.models.auto.tokenization_auto"):
        importlib.import_module(library)
    describe(models.SHAPES["llama-3.2-1b"])  # Transformers imports much of itself only when a config is first read.
    imported = harness.resident_bytes()
    code = library_bytes()
    model = models.load(name, options)
    model.generate(models.prompt(prompt_tokens), max_new_tokens=new_tokens, seed=0, ignore_eos=True)
    code = library_bytes() - code
    peak = harness.resident_bytes("VmHWM") - imported - code

    network = model.network
    device = model.network.backend.device
    if device.type == "cuda":
        peak = torch.cuda.max_memory_reserved(device)
    weights = network.layer_bytes() + sum(table.nbytes for table in {network.head.table, network.embedding.table})
    needed = weights + models.cache_bytes(model, prompt_tokens + new_tokens)
    return {
        "profile": options.profile,
        "weights and cache, MB": needed / 1e6,
        "4-bit copy of the head, MB": network.head.coarse.matrix.nbytes / 1e6 if network.head.coarse else 0,
        "library code paged in, MB": code / 1e6,
        f"peak on {device.type}, MB": peak / 1e6,
        "ratio": peak / needed,
    }


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--model", default="llama-3.2-1b", help=f"{', '.join(models.SHAPES)}, a folder or a hub id")
    flags.add_argument("--prompt", type=int, default=128, help="tokens of the prompt")
    flags.add_argument("--new", type=int, default=128, help="tokens to generate")
    arguments = flags.parse_args(argv)
    report = harness.Report(arguments, harness.native_backend(arguments))
    where = dict(kv="int8", device=arguments.device, threads=arguments.threads)
    if arguments.model not in models.SHAPES:
        models.load(arguments.model, LoadOptions(**where))  # Quantizing on first use is not what is measured.
    rows = []
    for profile in ("fast", "memory"):
        options = LoadOptions(profile=profile, **where)
        rows.append(harness.in_fresh_process(measure, arguments.model, options, arguments.prompt, arguments.new))
    report.table("Memory", rows)
    report.finish()


if __name__ == "__main__":
    main()
