"""Texts embedded each second, beside sentence-transformers if it is installed, and how far the two agree."""

import importlib.util
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import harness
from orbitquant.files import read_text
from orbitquant.runtime.embed.model import EmbeddingModel
from orbitquant.runtime.load import load_model
from orbitquant.runtime.support.options import LoadOptions

OURS = "orbitquant"
PEER = "sentence-transformers"

Embed = Callable[[list[str]], Tensor]


def passages(words: Sequence[str], count: int, fewest_words: int, most_words: int) -> list[str]:
    """Runs of words from seeded places in a text."""
    generator = random.Random(0)
    starts = [generator.randrange(len(words) - most_words) for _ in range(count)]
    return [" ".join(words[start : start + generator.randint(fewest_words, most_words)]) for start in starts]


def embed_all(embed: Embed, calls: Sequence[list[str]]) -> Tensor:
    return torch.cat([embed(texts) for texts in calls])


def rate(embed: Embed, calls: Sequence[list[str]], device: torch.device) -> harness.Figures:
    return {"texts/s": sum(map(len, calls)) / harness.seconds(partial(embed_all, embed, calls), device)}


def peer(name: str, device: torch.device) -> Embed:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device=str(device), model_kwargs={"dtype": torch.float32})
    return lambda texts: torch.from_numpy(model.encode(texts))


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("text", type=Path, help="UTF-8 prose, from which the texts are cut")
    flags.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a folder or a hub id")
    flags.add_argument("--recipe", help="of a decoder")
    flags.add_argument("--texts", type=int, default=256, help="the texts of each workload")
    flags.add_argument("--words", type=int, default=120, help="the most words of a passage")
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    options = LoadOptions(device=arguments.device, threads=arguments.threads, recipe=arguments.recipe)
    model = load_model(arguments.model, options)
    if not isinstance(model, EmbeddingModel):
        raise SystemExit(f"{arguments.model} is not an embedding model.")
    field: dict[str, Embed] = {OURS: model.embed}
    if importlib.util.find_spec("sentence_transformers"):
        field[PEER] = peer(arguments.model, backend.device)

    words = read_text(arguments.text).split()
    sentences = passages(words, arguments.texts, 1 + arguments.words // 30, 1 + arguments.words // 5)
    workloads = {
        "sentences, one a call": [[sentence] for sentence in sentences],
        "sentences, all in one call": [sentences],
        "passages, all in one call": [passages(words, arguments.texts, 1 + arguments.words // 3, arguments.words)],
    }
    rows = []
    for workload, calls in workloads.items():
        contenders = {name: partial(rate, embed, calls, backend.device) for name, embed in field.items()}
        results = harness.interleaved(contenders, arguments.runs)
        row: dict[str, object] = {"workload": workload}
        row |= {f"{name}: texts/s": figures["texts/s"] for name, figures in results.items()}
        if PEER in field:
            cosines = torch.cosine_similarity(embed_all(field[OURS], calls), embed_all(field[PEER], calls))
            row["speed"] = results[OURS]["texts/s"] / results[PEER]["texts/s"]
            row["1 - least cosine"] = 1 - float(cosines.min())
        rows.append(row)
    report.table("Embeddings", rows)
    report.finish()


if __name__ == "__main__":
    main()
