"""What differs between the families of models that see. Transformers' vision code is imported only on first use."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar

from torch import Tensor, nn

from orbitquant.runtime.families.config import parse

Inputs = dict[str, Tensor]  # For one pass through a tower.


@dataclass(frozen=True)
class Layout:
    """How an image stands in a prompt."""

    text: str
    runs: Sequence[int]  # The length of each run of placeholders in the text.
    grid: tuple[int, int] | None = None  # The rows and columns of a single run, if RoPE turns its tokens by them.


class Family(ABC):
    """One model's way from an image to its embeddings. It holds no weights."""

    marker: ClassVar[str]  # What the chat template writes for an image.
    placeholder: ClassVar[str]  # The token whose place an embedding takes.
    most_patches: ClassVar[int]  # In one pass through the tower of a published model. Memory is planned for so many.
    unused_tensors: ClassVar[str] = r".*\.position_ids"

    def __init__(self, settings: dict[str, Any], preprocessing: dict[str, Any]) -> None:
        """`settings` are those of config.json, and `preprocessing` those of the model's image processor."""
        self.settings = settings
        self.preprocessing = preprocessing

    @cached_property
    def config(self) -> Any:
        config = parse(self.settings)
        # A config can name an attention kernel on the hub, which would be downloaded and run.
        config._attn_implementation = "eager"
        config.vision_config.update({"return_dict": True, "output_hidden_states": False, "output_attentions": False})
        return config

    @cached_property
    def preprocessor(self) -> Any:
        return self.make_preprocessor()

    @abstractmethod
    def make_preprocessor(self) -> Any:
        """Transformers' image processor for Pillow."""

    @abstractmethod
    def layout(self, width: int, height: int) -> Layout:
        """The text for an image of this size. Raises ValueError for a shape that the model cannot take."""

    @abstractmethod
    def passes(self, image: Any, device_type: str) -> list[Inputs]:
        """Preprocesses a Pillow image into the inputs of each pass through the tower."""

    @abstractmethod
    def modules(self) -> dict[str, nn.Module]:
        """Builds the vision model and the projector, under the names that their tensors begin with."""

    @abstractmethod
    def embeddings(self, modules: nn.ModuleDict, inputs: Inputs) -> Tensor:
        """Runs one pass: [parts, tokens, width], as network/spans.py describes it."""

    def model_class(self, suffix: str) -> Any:
        """A class of Transformers' for this model type. With "VisionModel", Qwen3VLConfig gives Qwen3VLVisionModel."""
        config_class = type(self.config)
        modeling = import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
        return getattr(modeling, config_class.__name__.removesuffix("Config") + suffix)

    def configured(self, preprocessor_class: Any, **fixed: Any) -> Any:
        """An image processor with the model's settings, of which `fixed` replaces some. It always resizes."""
        return preprocessor_class.from_dict(deepcopy(self.preprocessing) | fixed | {"do_resize": True})
