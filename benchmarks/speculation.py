"""What speculation gains on a file of prompts, by default and with a draft model, against --no-speculation."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import harness
from orbitquant.files import read_text
from orbitquant.runtime.load import load_text_model
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.text.model import TextModel

PLAIN = "plain"


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("prompts", type=Path, help="JSON Lines, each with an id and a prompt")
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a folder or a hub id")
    flags.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="likewise")
    flags.add_argument("--new", type=int, default=128, help="the most tokens of a reply")
    flags.add_argument("--temperature", type=float, default=0.7)
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    options = LoadOptions(kv="int8", backend=backend)
    ways = {PLAIN: dict(speculation=False), "default": {}, "draft": dict(draft_model=arguments.draft_model)}
    models = {name: load_text_model(arguments.model, replace(options, **changes)) for name, changes in ways.items()}

    def reply(model: TextModel, prompt: str, replies: set[tuple[int, ...]]) -> harness.Figures:
        settings = dict(max_new_tokens=arguments.new, temperature=arguments.temperature, seed=1)
        result = model.generate([{"role": "user", "content": prompt}], **settings)
        replies.add(tuple(result.token_ids))
        return {"tokens/s": result.timing.decode_tokens_per_s, "steps": max(1, result.steps)}

    rows = []
    for line in map(json.loads, filter(str.strip, read_text(arguments.prompts).split("\n"))):
        replies: set[tuple[int, ...]] = set()
        field = {name: partial(reply, model, line["prompt"], replies) for name, model in models.items()}
        results = harness.interleaved(field, arguments.runs)
        plain = results.pop(PLAIN)
        row = {"prompt": line["id"], "same tokens": len(replies) == 1, "plain tokens/s": plain["tokens/s"]}
        for name, figures in results.items():
            row[f"{name}: speed"] = figures["tokens/s"] / plain["tokens/s"]
            row[f"{name}: tokens a step"] = plain["steps"] / figures["steps"]
        rows.append(row)
    report.table("Speculation", rows)
    report.finish()


if __name__ == "__main__":
    main()
