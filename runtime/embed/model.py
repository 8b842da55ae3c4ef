"""The public face of a loaded embedding model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn import functional

from orbitquant.errors import InputError, NumericalError
from orbitquant.kernels.graph import release_unused_memory
from orbitquant.runtime.embed.network import EmbeddingNetwork
from orbitquant.runtime.embed.pooling import Pool, VectorLayers
from orbitquant.runtime.embed.texts import EmbeddingInput, EmbeddingTexts
from orbitquant.runtime.store.catalog import Entry
from orbitquant.runtime.store.folder import ModelFolder, refuse_generating
from orbitquant.runtime.support.checks import check_integer
from orbitquant.runtime.support.torch_state import plain_torch


class EmbeddingModel:
    """A loaded model that turns each text into a vector. Any number of threads may use it at once."""

    def __init__(
        self, folder: ModelFolder, texts: EmbeddingTexts, network: EmbeddingNetwork, entry: Entry | None
    ) -> None:
        spec = folder.embedder
        assert spec is not None
        self.name = folder.name
        self.entry = entry  # What the cache lists for it.
        self.load_s = 0.0
        self._network: EmbeddingNetwork | None = network
        self._texts = texts
        self._texts.max_length = min(texts.max_length, network.max_length)
        self._pooling_modes = spec.pooling_modes
        self._layers = VectorLayers(spec, folder.architecture.width)
        self.width = min(self._layers.width, spec.dimensions or self._layers.width)

    @property
    def max_length(self) -> int:
        """The most tokens of a text, with its special tokens and any prompt."""
        return self._texts.max_length

    def embed(self, texts: Iterable[str], *, dimensions: int | None = None) -> Tensor:
        """The texts' vectors, as float32 [len(texts), width] on the CPU.

        With `dimensions`, each keeps only its first numbers, and is normalized again if the model normalizes.
        """
        if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
            raise InputError("embed takes a list of texts. Put a single one in a list.")
        return self.embed_ids(self.encode(list(texts)), dimensions)

    def encode(self, inputs: Sequence[EmbeddingInput]) -> list[list[int]]:
        """The token ids of each input. One that is empty or too long is refused by its index."""
        return self._texts.encode(inputs)

    def embed_ids(self, ids: Sequence[list[int]], dimensions: int | None = None) -> Tensor:
        """Like `embed`, for what `encode` has returned."""
        network = self._network
        if network is None:
            raise InputError(f"{self.name} was closed. Load it again.")
        if dimensions is None:
            dimensions = self.width
        check_integer("dimensions", dimensions, 1, self.width)
        pools = [Pool(self._pooling_modes, len(each), self._texts.unpooled_tokens) for each in ids]
        network.fill(ids, pools)
        with plain_torch():
            if not pools:
                return torch.empty(0, dimensions)
            vectors = self._layers(torch.stack([pool.vector() for pool in pools]).cpu())
            if not vectors.isfinite().all():
                raise NumericalError("a vector holds NaN or infinity. The weights are probably damaged; replace them.")
            if dimensions < self._layers.width:
                vectors = vectors[:, :dimensions].contiguous()
                if self._layers.normalizes:
                    vectors = functional.normalize(vectors)
            return vectors

    def generate(self, *_: Any, **__: Any) -> NoReturn:
        """Raises InputError, since an embedding model generates nothing. The other such methods do the same."""
        refuse_generating(self.name)

    stream = generate_many = generate_song = score = logits = generate

    def warm_up(self) -> None:
        """Does now what would slow the first request down."""
        assert self._network is not None
        self._network.fill([[0]], [Pool(self._pooling_modes, 1, 0)])

    def close(self) -> None:
        """Frees the weights. Requests that are under way fail, and so do later ones."""
        network = self._network
        if network is None:
            return
        self._network = None
        network.close()
        release_unused_memory(network.device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
