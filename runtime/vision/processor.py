"""Turns an image's size and digest into the text and the spans that stand for it in a prompt."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch

from orbitquant.errors import InputError, one_line
from orbitquant.notes import digest_of
from orbitquant.runtime.engine.prompt import EmbeddingSpan
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.support import environment
from orbitquant.runtime.support.locks import fork_safe_lock
from orbitquant.runtime.vision.family import Family
from orbitquant.runtime.vision.gemma3 import Gemma3
from orbitquant.runtime.vision.gemma4 import Gemma4, Gemma4Unified
from orbitquant.runtime.vision.image import Image
from orbitquant.runtime.vision.mistral3 import Mistral3
from orbitquant.runtime.vision.qwen import Qwen
from orbitquant.runtime.vision.smolvlm import SmolVlm

FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "idefics3": SmolVlm,
    "ministral3": Mistral3,
    "mistral3": Mistral3,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "qwen3_vl": Qwen,
    "qwen3_vl_moe": Qwen,
    "qwen4": Qwen,
    "qwen4_exp": Qwen,
    "qwen4_moe": Qwen,
    "smolvlm": SmolVlm,
}
_TRIAL_SIDE = 512
_SET_UP_LOCK = fork_safe_lock()  # A child that was forked during an import could never finish it.


class ImageText(NamedTuple):
    """What takes the place of one marker. The spans are in order, and their starts have yet to be set."""

    text: str
    spans: list[EmbeddingSpan]


@dataclass(frozen=True)
class TowerInput:
    """An image as its spans hand it to the tower."""

    image: Image
    digest: bytes  # That of its spans.
    tokens: int
    family: Family


class ImageProcessor:
    """Expands a model's image markers. It reads no weights and decodes no image. Any thread may use it."""

    def __init__(self, folder: ModelFolder, encode: Callable[[str], list[int]]) -> None:
        """`encode` tokenizes a text with its special tokens recognized, and adds none."""
        self._folder = folder
        self._encode = encode
        self._family_class = FAMILIES[folder.settings["model_type"]]
        self.marker = self._family_class.marker  # The text that the chat template writes for an image.

    @cached_property
    def placeholder_id(self) -> int:
        """The id that every position of a span has."""
        placeholder = self._family_class.placeholder
        ids = self._encode(placeholder)
        if len(ids) != 1 or ids[0] >= self._folder.architecture.vocabulary:
            raise InputError(f"{self._folder.name} has no token {placeholder} for images. Give it its own tokenizer.")
        return ids[0]

    def expansion(self, image: Image) -> ImageText:
        """The text that Transformers' processor puts in a marker's place, with a span for each run of placeholders."""
        with _SET_UP_LOCK:
            family = self._family
            arithmetic = self._arithmetic
        width, height = image.size
        try:
            layout = family.layout(width, height)
        except ValueError as error:
            raise InputError(
                f"{image.place} has {width} by {height} pixels, a shape that this model cannot take "
                f"({one_line(error)}). Crop or pad it."
            ) from None
        digest = hashlib.sha256(arithmetic + image.digest).digest()
        tower_input = TowerInput(image, digest, sum(layout.runs), family)
        spans = [
            EmbeddingSpan(0, length, digest, first_row, layout.grid, tower_input)
            for length, first_row in zip(layout.runs, accumulate(layout.runs, initial=0), strict=False)
        ]
        return ImageText(layout.text, spans)

    @cached_property
    def _family(self) -> Family:
        """The model's family, whose settings have been tried out."""
        family = self._family_class(self._folder.settings, self._folder.image_configs.image_processor or {})
        if family.config.image_token_id != self.placeholder_id:
            raise InputError(
                f"config.json gives images the token {family.config.image_token_id}, but {family.placeholder} is "
                f"{self.placeholder_id} in the tokenizer. Give {self._folder.name} its own tokenizer."
            )
        try:
            _ = family.preprocessor
            family.layout(_TRIAL_SIDE, _TRIAL_SIDE)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{self._folder.name} has invalid settings for images ({one_line(error)}). "
                "Replace its preprocessor_config.json or processor_config.json."
            ) from None
        return family

    @cached_property
    def _arithmetic(self) -> bytes:
        """Stands for all that embeddings depend on besides the image and the model's identity (store/identity.py)."""
        facts = {
            "preprocessing": self._family.preprocessing,
            "pillow": environment.installed_version("pillow"),
            # Unlike our kernels, torch's give other bits on another CPU.
            "cpu": [environment.device_name(torch.device("cpu")), torch.backends.cpu.get_cpu_capability()],
        }
        return digest_of(facts).encode()
