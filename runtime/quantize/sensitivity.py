"""How much an error in each product would move the model's predictions, from one pass forward and one back.

With g the gradient of the log-probability of tokens drawn from the model itself, an error d in a product's
output adds about (g . d)^2 / 2 to the KL divergence.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from orbitquant.checkpoint import Linear
from orbitquant.rounding import channel_scales
from orbitquant.runtime.families.architecture import Architecture, ProjectionSpec
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.network.workspace import Workspace
from orbitquant.runtime.quantize.float_layer import CalibrationSequence, FloatLayer, FloatProjection

# The share of the layers' weights that is kept at 8 bits. That makes 4.3 bits a weight, below the 4.5 of llama.cpp's
# smallest types.
_INT8_SHARE = 0.08


@dataclass
class Sensitivity:
    # For each sample, the importance of each of its tokens.
    tokens: dict[ProjectionSpec, list[Tensor]] = field(default_factory=dict)
    costs: dict[Linear, float] = field(default_factory=dict)  # Proportional to the KL that rounding each would add.

    def weighted(self, projection: ProjectionSpec, inputs: list[Tensor]) -> Iterable[Tensor]:
        """Scales a projection's inputs by each token's importance, for its Hessian.

        A token is weighted there by only the square root of its importance, since one gradient is a noisy estimate.
        """
        if projection not in self.tokens:
            return inputs
        return (x * importance[:, None] ** 0.25 for x, importance in zip(inputs, self.tokens[projection], strict=True))

    @cached_property
    def most_sensitive(self) -> set[Linear]:
        """The matrices that are worth 8 bits: those that cost most per weight."""
        sizes = {linear: linear.outputs * linear.inputs for linear in self.costs}
        room, chosen = _INT8_SHARE * sum(sizes.values()), set()
        for linear in sorted(sizes, key=lambda linear: -self.costs[linear] / sizes[linear]):
            if sizes[linear] <= room:
                room -= sizes[linear]
                chosen.add(linear)
        return chosen


def measure_sensitivity(
    architecture: Architecture, loader: Loader, samples: Sequence[CalibrationSequence], advance: Callable[[int], None]
) -> Sensitivity:
    """Measures the importance of each token and the cost of rounding each matrix.

    `samples` must be embedded already, and are not changed. `advance` is called twice for each layer.
    """
    positions, device = max(len(sample.residual) for sample in samples), loader.backend.device
    layer_inputs, samples = [], [sample.copy() for sample in samples]
    for spec in architecture.layers:
        layer_inputs.append([sample.residual.to("cpu", torch.bfloat16) for sample in samples])
        layer = FloatLayer(spec, loader, positions)
        for sample in samples:
            list(layer.products(sample))
        advance(1)

    sensitivity, gradients = Sensitivity(), _final_gradients(architecture, loader, samples)
    for spec in reversed(architecture.layers):
        layer = FloatLayer(spec, loader, positions)
        tallies: dict[ProjectionSpec, _Tally] = {}
        for index, layer_input in enumerate(layer_inputs.pop()):
            with torch.enable_grad():
                start = layer_input.to(device, torch.float32).requires_grad_()
                products = list(layer.products(sample := replace(samples[index], residual=start.clone())))
                watched = [start, *(product.outputs for product in products if product.outputs is not None)]
                gradients[index], *own = torch.autograd.grad(sample.residual, watched, gradients[index])
            for product, gradient in zip(products, own, strict=True):
                # Experts are stacked, so none can have more bits. Nor will they get the same tokens again.
                if (projection := product.projection.spec) not in layer.projections:
                    continue
                if projection not in tallies:
                    tallies[projection] = _Tally(product.projection)
                tallies[projection].add(product.inputs.detach(), gradient)
        for projection, tally in tallies.items():
            sensitivity.tokens[projection] = tally.tokens
            sensitivity.costs |= tally.costs()
        advance(1)
    return sensitivity


def _final_gradients(
    architecture: Architecture, loader: Loader, samples: Sequence[CalibrationSequence]
) -> list[Tensor]:
    head, generator = FloatProjection(architecture.head, loader), torch.Generator(loader.backend.device).manual_seed(0)
    gradients: list[Tensor] = []
    for sample in samples:
        with torch.enable_grad():
            hidden = sample.residual.clone().requires_grad_()
            work = Workspace(len(hidden), hidden.device)
            next(head.ops(hidden, logits := work.floats("logits", architecture.vocabulary), work)).reference()
            if cap := architecture.softcap:
                logits = cap * torch.tanh(logits / cap)
        # This random gradient has the covariance of a drawn token's, diag(p) - p p^T, without its rare huge values.
        probs = logits.detach().softmax(dim=1)
        noise = torch.empty_like(probs).bernoulli_(0.5, generator=generator).mul_(2).sub_(1).mul_(probs.sqrt())
        gradients += torch.autograd.grad(logits, hidden, noise - probs * noise.sum(dim=1, keepdim=True))
    return gradients


class _Tally:
    """One projection's sums over the samples."""

    def __init__(self, projection: FloatProjection) -> None:
        self._linears, squares = projection.spec.linears, projection.matrix.float().square()
        self._sizes = [linear.outputs for linear in self._linears]
        self._row_energies = squares.sum(dim=1)  # A row's rounding error grows with its norm.
        self._column_energies = torch.stack([part.sum(dim=0) for part in squares.split(self._sizes)])
        # For each matrix, the inputs' squares, weighted by each token's importance to that matrix.
        self._input_energies = torch.zeros_like(self._column_energies)
        self.tokens: list[Tensor] = []

    def add(self, inputs: Tensor, gradient: Tensor) -> None:
        parts = (gradient.square() * self._row_energies).split(self._sizes, dim=1)
        importance = torch.stack([part.sum(dim=1) for part in parts])
        self.tokens.append(importance.sum(dim=0))
        self._input_energies.addmm_(importance, inputs.square())

    def costs(self) -> dict[Linear, float]:
        """The cost of rounding each matrix.

        It is estimated as if with channel scales, which like error feedback protect the channels with large inputs.
        """
        inputs, columns = self._input_energies, self._column_energies
        squares = channel_scales(inputs.sum(dim=0)).square().to(inputs.device)
        costs = (inputs / squares).mean(dim=1) * (columns @ squares) / columns.sum(dim=1).clamp_min(1e-30)
        return dict(zip(self._linears, costs.tolist(), strict=True))
