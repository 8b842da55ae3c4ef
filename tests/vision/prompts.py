"""Prompts with images, put together without a chat template."""

from dataclasses import replace
from functools import partial

from orbitquant.runtime.vision.image import Image
from orbitquant.runtime.vision.processor import ImageProcessor
from tests.vision.tiny_vision import png


def image(width=40, height=24, seed=0):
    return Image.of_bytes(png(width, height, seed), f"image {seed}")


def encoder_of(folder):
    from tokenizers import Tokenizer

    tokenize = partial(Tokenizer.from_file(str(folder.path / "tokenizer.json")).encode, add_special_tokens=False)
    return lambda text: tokenize(text).ids


def processor_of(folder):
    return ImageProcessor(folder, encoder_of(folder))


def prompt_of(model, *parts):
    """The ids and the spans of some texts and images."""
    folder = model.placed.folder
    processor = processor_of(folder)
    expansions = [part if isinstance(part, str) else processor.expansion(part) for part in parts]
    ids = encoder_of(folder)("".join(getattr(each, "text", each) for each in expansions))
    spans = []
    for each in expansions:
        for span in getattr(each, "spans", ()):
            spans.append(replace(span, start=ids.index(processor.placeholder_id, spans[-1].end if spans else 0)))
    return ids, spans
