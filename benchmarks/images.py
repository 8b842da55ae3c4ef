"""SmolVLM's time to the first token of a question about a picture, beside Transformers, and how far the two agree."""

import itertools
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from benchmarks import harness
from orbitquant.runtime.engine.teacher_forcing import forced_logits
from orbitquant.runtime.load import load_text_folder
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.store.sources import open_folder
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.text.model import TextModel
from orbitquant.runtime.verify.metrics import divergences

OURS = "orbitquant"
DESCRIBE = "Describe this picture in detail."
SECOND_QUESTION = "Which colors does it have?"


def drawn_pictures() -> list[PIL.Image.Image]:
    """A scene, a chart and a sign."""
    scene = PIL.Image.new("RGB", (640, 640), "skyblue")
    pen = PIL.ImageDraw.Draw(scene)
    pen.rectangle((0, 480, 640, 640), fill="green")
    pen.ellipse((480, 40, 600, 160), fill="yellow")
    pen.rectangle((140, 300, 380, 500), fill="red")
    pen.polygon([(110, 300), (410, 300), (260, 170)], fill="brown")
    pen.rectangle((235, 400, 290, 500), fill="black")

    chart = PIL.Image.new("RGB", (640, 480), "white")
    pen = PIL.ImageDraw.Draw(chart)
    font = PIL.ImageFont.load_default(32)
    pen.text((190, 20), "Sales by month", fill="black", font=font)
    for index, (month, height) in enumerate({"May": 120, "June": 210, "July": 320}.items()):
        left = 90 + 170 * index
        pen.rectangle((left, 410 - height, left + 110, 410), fill="steelblue")
        pen.text((left + 20, 420), month, fill="black", font=font)

    sign = PIL.Image.new("RGB", (480, 640), "darkgreen")
    PIL.ImageDraw.Draw(sign).text((50, 200), "LIBRARY\nOpen 9 to 5", fill="white", font=PIL.ImageFont.load_default(72))
    return [scene, chart, sign]


def with_tiles(folder: ModelFolder, across: int) -> ModelFolder:
    """The model with an image processor that cuts a picture's longer side into so many tiles."""
    settings = folder.image_configs.image_processor or {}
    size = {"longest_edge": across * settings["max_image_size"]["longest_edge"]}
    return replace(folder, image_configs=replace(folder.image_configs, image_processor=settings | {"size": size}))


def chat(picture: PIL.Image.Image, question: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": question}]}]


class Source:
    """The unquantized model in Transformers. Its whole processor needs torchvision, so it is given our ids."""

    def __init__(self, folder: ModelFolder, device: torch.device, dtype: torch.dtype) -> None:
        self._model: Any = AutoModelForImageTextToText.from_pretrained(folder.path, dtype=dtype)
        self._model.to(device)
        self._preprocessor = Idefics3ImageProcessorPil.from_dict(deepcopy(folder.image_configs.image_processor or {}))

    @torch.inference_mode()
    def logits(self, ids: list[int], picture: PIL.Image.Image, kept: int) -> Tensor:
        """The float32 logits of the last `kept` positions."""
        pixels = self._preprocessor(picture, return_tensors="pt").to(self._model.device)
        logits: Tensor = self._model(
            torch.tensor([ids], device=self._model.device), logits_to_keep=kept, **pixels
        ).logits
        return logits[0].float().cpu()

    def first_token(self, ids: list[int], picture: PIL.Image.Image) -> harness.Figures:
        return {"first token, s": harness.seconds(partial(self.logits, ids, picture, 1), self._model.device)}


def first_tokens(model: TextModel, picture: PIL.Image.Image, salts: Iterator[int]) -> harness.Figures:
    """Asks two questions about a picture that no cache has, and then times the tower alone."""
    device = model.network.backend.device
    ask = partial(model.generate, max_new_tokens=1, temperature=0, cache_salt=str(next(salts)))
    first_s = harness.seconds(partial(ask, chat(picture, DESCRIBE)), device)
    second_s = harness.seconds(partial(ask, chat(picture, SECOND_QUESTION)), device)

    [span, *_] = model.prompter.encode(chat(picture, DESCRIBE), model.max_length).spans
    assert model.network.tower
    began = perf_counter()
    model.network.tower.embed(span.image, b"%d" % next(salts)).result()
    return {"first token, s": first_s, "second question, s": second_s, "tower, s": perf_counter() - began}


def reply_divergences(model: TextModel, source: Source, picture: PIL.Image.Image, tokens: int) -> tuple[str, Tensor]:
    """The model's greedy description of a picture, and the KL divergence from the source at each of its tokens."""
    messages = chat(picture, DESCRIBE)
    reply = model.generate(messages, max_new_tokens=tokens, temperature=0)
    prompt = model.prompter.encode(messages, model.max_length)
    ids = [*prompt.ids, *reply.token_ids]
    kept = len(reply.token_ids) + 1
    logits = forced_logits(model.scheduler, ids, len(ids), prompt.spans)[-kept:]
    return reply.text, divergences(source.logits(ids, picture, kept), logits)


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("pictures", nargs="*", type=Path, help="to describe, besides three drawn ones")
    flags.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="an unquantized SmolVLM")
    flags.add_argument("--calibration", default=LoadOptions().calibration)
    flags.add_argument("--across", type=int, default=4, help="tiles along a side: 1, 2 and 4 make 1, 5 and 17 tiles")
    flags.add_argument("--types", nargs="+", default=["float32", "bfloat16"], help="in which Transformers is timed")
    flags.add_argument("--tokens", type=int, default=96, help="the most of a description; 0 measures no divergence")
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    folder = with_tiles(open_folder(arguments.model), arguments.across)
    options = LoadOptions(device=arguments.device, threads=arguments.threads, calibration=arguments.calibration)
    model = load_text_folder(folder, options, perf_counter(), None)
    sources = {name: Source(folder, backend.device, getattr(torch, name)) for name in {"float32", *arguments.types}}
    pictures = [*drawn_pictures(), *(PIL.Image.open(path).convert("RGB") for path in arguments.pictures)]

    if arguments.runs:
        ids = model.prompter.encode(chat(pictures[0], DESCRIBE), model.max_length).ids
        contenders = {OURS: partial(first_tokens, model, pictures[0], itertools.count())}
        contenders |= {
            f"Transformers, {name}": partial(sources[name].first_token, ids, pictures[0]) for name in arguments.types
        }
        results = harness.interleaved(contenders, arguments.runs)
        report.table("First token", [{"contender": name, **figures} for name, figures in results.items()])
        ours = results.pop(OURS)
        ratios = {
            "prompt tokens": len(ids),
            "speed over Transformers' best": min(each["first token, s"] for each in results.values())
            / ours["first token, s"],
            "second question's share": ours["second question, s"] / ours["first token, s"],
            "tower's share": ours["tower, s"] / ours["first token, s"],
        }
        report.table("Ratios", [ratios])

    if arguments.tokens:
        replies = [reply_divergences(model, sources["float32"], picture, arguments.tokens) for picture in pictures]
        replies.append(("(all)", torch.cat([each for _, each in replies])))
        rows = [{"reply": text[:60], "tokens": len(each), "mean KL": float(each.mean())} for text, each in replies]
        report.table("Divergence from the source", rows)
    report.finish()


if __name__ == "__main__":
    main()
