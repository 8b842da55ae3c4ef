"""How a model is to be run. Everything is checked here, before any weights are read."""

import re
from dataclasses import dataclass

import torch

from orbitquant.checkpoint import RECIPES
from orbitquant.errors import InputError
from orbitquant.kernels.attention import AttentionLayout
from orbitquant.kernels.backend import Backend
from orbitquant.runtime.engine.decoder import DecodeOptions
from orbitquant.runtime.engine.request import check_choice, check_integer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CALIBRATIONS = ("none", "quick", "full")
_MOST_THREADS = 256
_QUEUED_STEPS = 4  # An estimate: enough that a GPU never waits for Python, few enough to waste little past a stop.


@dataclass(frozen=True)
class LoadOptions:
    """The keywords of `load`; docs/reference.md describes them."""

    profile: str = "fast"
    recipe: str | None = None
    calibration: str = "quick"
    kv: str = "bf16"
    attention: str = "ordered"
    device: str = "auto"
    backend: str | Backend = "auto"  # Tests and benchmarks pass their own.
    dtype: str = "bf16"
    max_length: int | None = None
    threads: int | None = None
    graph: bool = True
    fuse_rms_quant: bool = True
    full_head: bool | None = None  # None: whichever is faster.

    def __post_init__(self) -> None:
        check_choice("profile", self.profile, ("fast", "memory"))
        check_choice("calibration", self.calibration, CALIBRATIONS)
        check_choice("kv", self.kv, ("bf16", "int8"))
        check_choice("attention", self.attention, ("ordered", "subwarp"))
        check_choice("dtype", self.dtype, ("bf16", "fp32"))
        if self.recipe is not None:
            check_choice("recipe", self.recipe, RECIPES)
        if not isinstance(self.backend, Backend):
            check_choice("backend", self.backend, ("auto", "native", "torch"))
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", str(self.device)):
            raise InputError(f"device is {self.device!r}; it must be auto, cpu, cuda or cuda:N.")
        if self.max_length is not None:
            check_integer("max_length", self.max_length, 2)
        if self.threads is not None:
            check_integer("threads", self.threads, 1, _MOST_THREADS)
        if self.attention == "subwarp" and self.kv != "int8":
            raise InputError("subwarp attention reads only an INT8 cache. Add --kv int8, or use ordered attention.")

    def decoding(self, backend: Backend) -> DecodeOptions:
        return DecodeOptions(
            cache_dtype=torch.int8 if self.kv == "int8" else backend.dtype,
            layout=AttentionLayout[self.attention.upper()],
            grow_cache=self.profile == "memory",
            queue_depth=_QUEUED_STEPS if self.profile == "fast" and backend.device.type == "cuda" else 1,
            graph=self.graph,
        )
