"""What the disk cache saves and costs: a long prompt computed without it, computed and written, and then restored."""

import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from benchmarks import harness, models
from orbitquant.runtime.engine.disk import disk_cache
from orbitquant.runtime.engine.disk.layout import model_folders, stored_files
from orbitquant.runtime.support.options import DEFAULT_MODEL, LoadOptions

_LIMIT_GB = 100


def run_once(name: str, options: LoadOptions, prompt: list[int], new_tokens: int) -> tuple[harness.Row, list[int]]:
    """Loads the model anew, and returns the figures and the tokens of one request."""
    torch.manual_seed(0)  # A shape's random weights must be the same at each load.
    with models.load(name, options) as model:
        began = time.perf_counter()
        result = model.generate(prompt, max_new_tokens=new_tokens, seed=0, ignore_eos=True)
        decode_rate = result.timing.decode_tokens_per_s
        first_token_s = time.perf_counter() - began - (new_tokens - 1) / decode_rate
    row = {"cached": result.cached_tokens, "first token, s": first_token_s, "decode, tokens/s": decode_rate}
    return row, result.token_ids


def drop_from_memory(paths: list[str]) -> None:
    """Makes the system forget its copies of some files, so that they are next read from the disk."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(name: str, options: LoadOptions, prompt: list[int], new_tokens: int, folder: Path) -> list[harness.Row]:
    """The same request four times. The disk cache must lie in `folder`, which is empty."""
    with_disk = replace(options, disk_cache=_LIMIT_GB)
    runs = {"computed": run_once(name, options, prompt, new_tokens)}
    runs["computed and written"] = run_once(name, with_disk, prompt, new_tokens)
    runs["restored from the system's memory"] = run_once(name, with_disk, prompt, new_tokens)
    drop_from_memory([file.path for model in model_folders(folder) for file in stored_files(model)])
    runs["restored from the disk"] = run_once(name, with_disk, prompt, new_tokens)

    computed, expected_tokens = runs["computed"]
    rows = []
    for how, (row, tokens) in runs.items():
        share = row["first token, s"] / computed["first token, s"]
        rows.append({"prompt": how, **row, "share of computing": share, "same tokens": tokens == expected_tokens})
    return rows


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--model", default=DEFAULT_MODEL, help=f"{', '.join(models.SHAPES)}, a folder or a hub id")
    flags.add_argument("--long", type=int, default=8000, help="tokens of the prompt")
    flags.add_argument("--new", type=int, default=150, help="tokens of the reply")
    flags.add_argument("--folder", type=Path, default=Path.cwd(), help="where a temporary disk cache is made")
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as temporary:
        folder = Path(temporary).absolute()
        # The user's own stored prompts are neither used nor evicted.
        with mock.patch.object(disk_cache, "prompts_folder", return_value=folder):
            prompt = models.prompt(arguments.long)
            rows = compare(arguments.model, LoadOptions(backend=backend), prompt, arguments.new, folder)
    report.table("A long prompt", rows)
    report.finish()


if __name__ == "__main__":
    main()
