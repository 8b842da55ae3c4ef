"""The copy of a model that is rounded without calibration, and that lives only to write the calibration text."""

import gc
from collections.abc import Callable
from dataclasses import replace

import torch

from orbitquant.formats.checkpoint import Checkpoint, Linear
from orbitquant.kernels.backend import Backend
from orbitquant.kernels.graph import release_unused_memory
from orbitquant.method.codebook import Codebook
from orbitquant.method.trellis import TRELLISES, Trellis
from orbitquant.method.weights import Weight
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.quantize.nearest import NearestRounding
from orbitquant.runtime.quantize.samples import Budget, sample_text
from orbitquant.runtime.store.sizes import count_weights
from orbitquant.runtime.support.progress import progress
from orbitquant.runtime.text.prompts import Prompter

_WEIGHTS_IN_A_STEP = 10**6


class RoughRounding(NearestRounding):
    """Rounds to 4 bits without a search, which is quicker. For a result with fewer, it takes 3, so as to be no larger."""

    def __init__(
        self, source: Checkpoint, architecture: Architecture, recipe: str, backend: Backend, result_bits: float
    ) -> None:
        super().__init__(source, architecture, recipe, backend)
        self._result_bits = result_bits

    def codebook_of(self, linear: Linear) -> Codebook | Trellis:
        return TRELLISES[3] if self._result_bits < 4 else self.codebook(linear.inputs, 4)


class _Watched(Checkpoint):
    """A checkpoint that reports each matrix as it is read."""

    def __init__(self, inner: Checkpoint, on_read: Callable[[Linear], None]) -> None:
        super().__init__(inner.files)
        self.recipe = inner.recipe
        self._inner = inner
        self._on_read = on_read

    def weight(self, linear: Linear) -> Weight:
        weight = self._inner.weight(linear)
        self._on_read(linear)
        return weight

    def codebook(self, width: int, bits: int) -> Codebook:
        return self._inner.codebook(width, bits)


def text_of_rough_copy(
    architecture: Architecture, loader: Loader, prompter: Prompter, budget: Budget
) -> list[list[int]]:
    """Loads the copy, has it write calibration sequences, and frees it, since it is nearly as large as the result."""
    sequences = sample_text(_load(architecture, loader, budget.length), prompter, budget)
    free_rough_copy(loader.backend.device)
    return sequences


def free_rough_copy(device: torch.device) -> None:
    """Gives back the memory of a copy that is no longer used, and that only cycles of references still hold."""
    gc.collect()
    release_unused_memory(device)


def _load(architecture: Architecture, loader: Loader, max_length: int) -> Network:
    def steps(linear: Linear) -> int:
        return max(1, count_weights([linear]) // _WEIGHTS_IN_A_STEP)

    with progress("Rounding a rough copy", sum(map(steps, architecture.linears()))) as advance:
        watched = _Watched(loader.checkpoint, lambda linear: advance(steps(linear)))
        return Network(architecture, replace(loader, checkpoint=watched), max_length)
