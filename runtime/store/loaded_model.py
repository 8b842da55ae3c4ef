"""What text models and song models have in common."""

import contextlib
import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NoReturn, Self

import numpy as np
from torch import Tensor

from orbitquant.errors import ContextLengthError, InputError, NumericalError
from orbitquant.kernels.graph import release_unused_memory
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.engine.scheduler import Scheduler
from orbitquant.runtime.engine.teacher_forcing import forced_logits
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.store.catalog import Entry
from orbitquant.runtime.store.folder import refuse_embeddings
from orbitquant.runtime.store.placed_model import PlacedModel
from orbitquant.runtime.support.checks import check_integer
from orbitquant.runtime.support.options import PromptInput, Sampling

_WARM_UP_CHUNK = 2 * MAX_DECODE_ROWS


class LoadedModel(ABC):
    """A model whose weights are on a back end until it is closed."""

    def __init__(self, placed: PlacedModel) -> None:
        self._placed: PlacedModel | None = placed
        self.name = placed.name
        self.load_s = 0.0

    @property
    def placed(self) -> PlacedModel:
        return self._check_open()

    @property
    def entry(self) -> Entry | None:
        """What the cache lists for the model."""
        return self.placed.entry

    @property
    @abstractmethod
    def scheduler(self) -> Scheduler: ...

    @property
    def network(self) -> Network:
        return self.scheduler.network

    @property
    def max_length(self) -> int:
        """The most tokens of prompt and output together."""
        return self.network.max_length

    def logits(self, ids: PromptInput, *, prefill: int = 1) -> Tensor:
        """float32 [len(ids), vocabulary], teacher-forced: `prefill` ids at once, the rest by decode steps."""
        tokens = checked_ids(ids, self.network.architecture.vocabulary, self.max_length, "ids")
        check_integer("prefill", prefill, 1, len(tokens))
        return forced_logits(self.scheduler, tokens, prefill)

    def embed(self, *_: object, **__: object) -> NoReturn:
        """Refuses, since only an embedding model makes vectors."""
        refuse_embeddings(self.name)

    def close(self) -> None:
        """Frees the weights, the cache and the graphs. Requests that are under way fail, and so do later ones."""
        if self._placed is None:
            return
        device = self._placed.loader.backend.device
        self._placed = None
        self._unload()
        release_unused_memory(device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def warm_up(self) -> None:
        """Does now what would slow the first request down."""

    @abstractmethod
    def _unload(self) -> None: ...

    def _check_open(self) -> PlacedModel:
        if self._placed is None:
            raise InputError(f"{self.name} was closed. Load it again.")
        return self._placed

    def _run_first_request(self, allowed: range) -> None:
        """Starts the threads, or loads and compiles a GPU's kernels, and records a step.

        A GPU prefills two small chunks, since the kernels for many rows and for a continued prompt load on first use.
        """
        tokens = 2 * _WARM_UP_CHUNK if self.network.backend.device.type == "cuda" else 1
        prompt = [0] * min(tokens, self.network.max_length - 1)
        new_tokens = min(2, self.network.max_length - len(prompt))
        request = Request(prompt, Sampling(temperature=0), new_tokens, allowed, reuses_cache=False)
        generation = Generation(request)
        generation.chunk_limit = _WARM_UP_CHUNK
        with contextlib.suppress(NumericalError):  # A real request will report it.
            self.scheduler.complete([generation])
        self.scheduler.clear_cache()


def checked_ids(given: object, vocabulary: int, most: int, name: str) -> list[int]:
    """Checks that a list, an array or a tensor holds one to `most` token ids, and returns them as a list."""
    ids = given.tolist() if isinstance(given, Tensor | np.ndarray) else given
    if not isinstance(ids, Sequence) or not ids:
        raise InputError(f"{name} is empty, or is neither text, a list of messages nor a list of token ids.")
    if isinstance(ids[0], str | list | tuple):
        raise InputError(f"{name} is a list of several prompts. Call generate_many for those, or join them into one.")
    if len(ids) > most:
        raise ContextLengthError(
            f"{name} has {len(ids)} tokens, but max_length leaves room for {most}. "
            "Shorten it, or load the model with a larger max_length if it has the positions and the memory.",
            tokens=len(ids),
            limit=most,
        )
    for token in ids:
        if not isinstance(token, numbers.Integral) or not 0 <= int(token) < vocabulary:
            raise InputError(f"{name} holds {token!r}, but token ids run from 0 to {vocabulary - 1}.")
    return list(map(int, ids))
