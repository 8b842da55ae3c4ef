"""From the hidden states of a text's tokens to its vector."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from orbitquant.formats.tensor_files import TensorFiles
from orbitquant.runtime.store.embedder_files import DenseSpec, EmbedderSpec


class Pool:
    """Reduces one text's hidden states as they arrive, so that those of a long text are never all in memory."""

    def __init__(self, modes: Sequence[str], length: int, skipped: int) -> None:
        """The text has `length` tokens, of which the first `skipped` are left out. The last always counts."""
        self._modes = modes
        self._length = length
        self._first = min(skipped, length - 1)
        self._results: dict[str, Tensor] = {}

    def add(self, begin: int, states: Tensor) -> None:
        """Takes in the states [tokens, width] of the positions from `begin` on."""
        if begin < self._first:
            states = states[self._first - begin :]
            begin = self._first
        if len(states) == 0:
            return
        for mode in set(self._modes):
            result = self._reduce(mode, begin, states)
            earlier = self._results.get(mode)
            if earlier is not None:
                result = torch.maximum(earlier, result) if mode == "max" else earlier + result
            self._results[mode] = result

    def vector(self) -> Tensor:
        """The results of all modes, joined."""
        return torch.cat([self._results[mode] for mode in self._modes])

    def _reduce(self, mode: str, begin: int, states: Tensor) -> Tensor:
        """What these states contribute. Every mode but `max` is a weighted sum of the text's states."""
        if mode == "max":
            return states.amax(dim=0)
        count = self._length - self._first
        if mode == "mean":
            return states.sum(dim=0) / count
        if mode == "mean_sqrt_len_tokens":
            return states.sum(dim=0).div(count**0.5)
        positions = torch.arange(begin, begin + len(states), device=states.device)
        if mode == "weightedmean":
            weights = (positions + 1) / sum(range(self._first + 1, self._length + 1))
        elif mode == "cls":
            weights = (positions == self._first).float()
        else:
            weights = (positions == self._length - 1).float()
        return weights @ states


class VectorLayers:
    """The Dense and Normalize modules that follow the pooling. They run on the CPU."""

    def __init__(self, spec: EmbedderSpec, hidden_width: int) -> None:
        self.width = hidden_width * len(spec.pooling_modes)
        self.normalizes = False  # Whether the results have length 1.
        self._layers: list[Callable[[Tensor], Tensor]] = []
        for module in spec.after_pooling:
            self.normalizes = not isinstance(module, DenseSpec)
            if isinstance(module, DenseSpec):
                self._add_dense(module)
            else:
                self._layers.append(functional.normalize)

    def __call__(self, pooled: Tensor) -> Tensor:
        """Takes pooled vectors [texts, modes * hidden width] to [texts, width]."""
        for layer in self._layers:
            pooled = layer(pooled)
        return pooled

    def _add_dense(self, spec: DenseSpec) -> None:
        files = TensorFiles([spec.weights])
        weight = files[files.require("linear.weight", (spec.outputs, self.width))].float()
        bias = None
        if spec.has_bias:
            bias = files[files.require("linear.bias", (spec.outputs,))].float()
        self._layers.append(partial(functional.linear, weight=weight, bias=bias))
        self._layers.append(getattr(torch.nn, spec.activation)())
        self.width = spec.outputs
