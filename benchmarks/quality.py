"""What quantizing costs: time, memory, size, KL divergence and speed; and what the selected head adds."""

import argparse
import tempfile
import time
import tomllib
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from benchmarks import contenders, harness, models
from orbitquant.files import read_text
from orbitquant.runtime.cli.quantize import quantize
from orbitquant.runtime.load import load_text_model
from orbitquant.runtime.support.options import DEFAULT_MODEL, LoadOptions, Settings
from orbitquant.runtime.text.model import TextModel
from orbitquant.runtime.text.prompts import Prompter
from orbitquant.runtime.verify.metrics import divergences
from orbitquant.runtime.verify.receipt import WINDOW_TOKENS, text_windows

_PROMPT_TOKENS = 16
_GREEDY_TOKENS = 100  # Short runs from many prompts, since long greedy text repeats itself.
_CHATS = Path(__file__).with_name("chats.toml")


@dataclass(frozen=True)
class Passage:
    """Token ids, of which those from `first_scored` on have their predictions compared."""

    ids: list[int]
    first_scored: int = 0

    def logits(self, model: TextModel) -> Tensor:
        return model.logits(self.ids, prefill=len(self.ids))[self.first_scored :]


def read_chats(prompter: Prompter) -> list[Passage]:
    """The chats in the model's own template, with thinking off. Only the replies are scored."""
    passages = []
    for chat in tomllib.loads(read_text(_CHATS))["chats"]:
        messages = [{"role": "system", "content": "You are helpful."}, {"role": "user", "content": chat["question"]}]
        prompt = prompter.tokenize(messages, WINDOW_TOKENS, "a chat", Settings(think=False)).ids
        reply = prompter.require_tokenizer().encode_rendered(chat["reply"])
        passages.append(Passage(prompt + reply, first_scored=len(prompt) - 1))
    return passages


def measure_quantizing(target: Path, way: str, arguments: argparse.Namespace) -> harness.Row:
    """Quantizes in one way, and returns the time, the peak of memory and the size."""
    began = time.perf_counter()
    recipe, calibration, *width = way.split(":")
    bits = float(width[0]) if width else None
    quantize(
        arguments.model, target, recipe, calibration, device=arguments.device, threads=arguments.threads, bits=bits
    )
    return {
        "seconds": time.perf_counter() - began,
        "peak, GB": harness.resident_bytes("VmHWM") / 1e9,
        "MB": sum(path.stat().st_size for path in target.iterdir()) / 1e6,
        "head's copy, MB": head_copy_bytes(target) / 1e6,
    }


def head_copy_bytes(folder: Path) -> int:
    """The size of the head's 4-bit copy, which is stored only for speed."""
    total = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            total += sum(file.get_tensor(name).nbytes for name in file.offset_keys() if ".coarse." in name)
    return total


def mean_kl(model: TextModel, passages: list[Passage], references: list[Tensor]) -> float:
    pairs = zip(passages, references, strict=True)
    return float(torch.cat([divergences(reference, passage.logits(model)) for passage, reference in pairs]).mean())


def compare_heads(folder: Path, options: LoadOptions, text: list[int], steps: int) -> harness.Row:
    """Counts the greedy runs in which the selected head chooses other tokens than the full one."""
    pair = [load_text_model(folder, replace(options, full_head=full)) for full in (True, False)]
    compared = 0
    differing = 0
    for start in count(step=_PROMPT_TOKENS):
        if compared >= steps:
            break
        prompt = text[start % len(text) :][:_PROMPT_TOKENS]
        full, selected = (
            model.generate(prompt, max_new_tokens=_GREEDY_TOKENS, temperature=0, ignore_eos=True).token_ids
            for model in pair
        )
        compared += len(full)
        if full != selected:
            differing += 1
    return {"greedy steps": compared, "runs that differ": differing}


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--model", default=DEFAULT_MODEL, help="an unquantized model's folder or hub id")
    flags.add_argument("--text", type=Path, required=True, help="its first 2048 tokens are measured")
    flags.add_argument("--ways", nargs="+", default=["w4a8:quick", "w4a8:full"], help="RECIPE:CALIBRATION[:BITS]")
    flags.add_argument("--head-steps", type=int, default=10_000, help="greedy steps on the last way; 0 skips them")
    flags.add_argument("--new", type=int, default=64, help="decode steps in a timed turn")
    flags.add_argument("--keep", type=Path, help="an existing folder in which to leave the quantized models")
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    options = LoadOptions(kv="int8", backend=backend)

    exact = LoadOptions(recipe="none", backend="torch", dtype="fp32", device=arguments.device)
    source = load_text_model(arguments.model, exact)
    windows = text_windows(read_text(arguments.text), source.prompter, WINDOW_TOKENS)
    measures = {"KL on the text": [Passage(ids) for ids in windows]}
    if source.prompter.require_tokenizer().has_template:
        measures["KL on chat and code"] = read_chats(source.prompter)
    references = {name: [passage.logits(source) for passage in passages] for name, passages in measures.items()}
    del source
    with tempfile.TemporaryDirectory() as scratch:
        rows = []
        field = {}
        for way in arguments.ways:
            folder = (arguments.keep or Path(scratch)) / way.replace(":", "-")
            cost = harness.in_fresh_process(measure_quantizing, folder, way, arguments)
            with load_text_model(folder, options) as model:
                quality = {name: mean_kl(model, measures[name], references[name]) for name in measures}
            rows.append({"way": way, **cost, **quality})
            field[way] = contenders.ours(models.load(str(folder), options), _PROMPT_TOKENS, arguments.new)
        speeds = harness.interleaved(field, arguments.runs)
        report.table("Quality", [row | {"decode/s": speeds[row["way"]]["decode/s"]} for row in rows])
        if arguments.head_steps:
            text = [token for ids in windows for token in ids]
            report.table("Selected head", [compare_heads(folder, options, text, arguments.head_steps)])
    report.finish()


if __name__ == "__main__":
    main()
