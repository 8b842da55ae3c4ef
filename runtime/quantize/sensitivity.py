"""How much an error in each product would move the model's predictions, from one pass forward and one back.

With g the gradient of the log-probability of tokens drawn from the model itself, an error d in a product's
output adds about (g . d)^2 / 2 to the KL divergence.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from orbitquant.method.rounding import channel_scales
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.layer_specs import LayerSpec, ProjectionSpec
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.quantize.float_layer import CalibrationSequence, FloatHead, FloatLayer, FloatProjection
from orbitquant.runtime.quantize.widths import stacks_of


@dataclass
class Sensitivity:
    """How much each projection's errors matter."""

    # For each sample, the importance of each of its tokens.
    tokens: dict[ProjectionSpec, list[Tensor]] = field(default_factory=dict)
    costs: dict[ProjectionSpec, float] = field(default_factory=dict)  # Proportional to the KL that rounding would add.

    def weighted(self, projection: ProjectionSpec, inputs: list[Tensor]) -> Iterable[Tensor]:
        """Scales a projection's inputs by each token's importance, for its Hessian.

        A token is weighted there by only the square root of its importance, since one gradient is a noisy estimate.
        """
        if projection not in self.tokens:
            return inputs
        return (x * importance[:, None] ** 0.25 for x, importance in zip(inputs, self.tokens[projection], strict=True))


def measure_sensitivity(
    layers: Sequence[LayerSpec],
    loader: Loader,
    samples: Sequence[CalibrationSequence],
    final_gradients: Callable[[Sequence[Tensor]], list[Tensor]],
    advance: Callable[[int], None],
) -> Sensitivity:
    """Measures the importance of each token and the cost of rounding each matrix.

    `samples` must be embedded already, and are not changed. `final_gradients` gives g for the last residuals.
    """
    positions = max(sample.first_position + len(sample.residual) for sample in samples)
    samples = [sample.copy() for sample in samples]
    saved_inputs = []  # Each layer's, so that the pass back can run one layer at a time.
    for spec in layers:
        saved_inputs.append([sample.residual.to("cpu", torch.bfloat16) for sample in samples])
        layer = FloatLayer(spec, loader, positions)
        for sample in samples:
            list(layer.products(sample))
        del layer  # It must be gone before the next one is loaded.
        advance(1)

    sensitivity = Sensitivity()
    gradients = final_gradients([sample.residual for sample in samples])
    for spec in reversed(layers):
        layer = FloatLayer(spec, loader, positions)
        tallies: dict[ProjectionSpec, _Tally] = {}
        for index, saved_input in enumerate(saved_inputs.pop()):
            layer_input = saved_input.to(loader.backend.device, torch.float32)
            gradients[index] = _backpropagate(layer, samples[index], layer_input, gradients[index], tallies)
        for projection, tally in tallies.items():
            sensitivity.costs[projection] = tally.cost()
            if projection in layer.projections:  # An expert will not get the same tokens again.
                sensitivity.tokens[projection] = tally.tokens
        del layer
        advance(1)
    return sensitivity


def _backpropagate(
    layer: FloatLayer,
    sample: CalibrationSequence,
    layer_input: Tensor,
    output_gradient: Tensor,
    tallies: dict[ProjectionSpec, "_Tally"],
) -> Tensor:
    """Takes one sample's gradient back through a layer, and returns it. Each product's is added to its tally."""
    with_width_to_choose = {projection for stack in stacks_of(layer.spec) for projection in stack}
    with torch.enable_grad():
        layer_input.requires_grad_()
        sample = replace(sample, residual=layer_input.clone())
        products = [product for product in layer.products(sample) if product.projection.spec in with_width_to_choose]
        outputs = [product.outputs for product in products if product.outputs is not None]
        input_gradient, *gradients = torch.autograd.grad(sample.residual, [layer_input, *outputs], output_gradient)
    for product, gradient in zip(products, gradients, strict=True):
        spec = product.projection.spec
        if spec not in tallies:
            tallies[spec] = _Tally(product.projection)
        tallies[spec].add(product.inputs.detach(), gradient)
    return input_gradient


def head_gradients(architecture: Architecture, loader: Loader, residuals: Sequence[Tensor]) -> list[Tensor]:
    """The gradient g with respect to each of the last layer's residuals [tokens, width]."""
    head = FloatHead(architecture, loader)
    generator = torch.Generator(loader.backend.device).manual_seed(0)
    gradients: list[Tensor] = []
    for residual in residuals:
        with torch.enable_grad():
            hidden = residual.clone().requires_grad_()
            logits = head.logits(hidden)
        # This random gradient has the covariance of a drawn token's, diag(p) - p p^T, without its rare huge values.
        probs = logits.detach().softmax(dim=1)
        noise = torch.empty_like(probs).bernoulli_(0.5, generator=generator).mul_(2).sub_(1).mul_(probs.sqrt())
        gradients += torch.autograd.grad(logits, hidden, noise - probs * noise.sum(dim=1, keepdim=True))
    return gradients


class _Tally:
    """One projection's sums over the samples."""

    def __init__(self, projection: FloatProjection) -> None:
        squares = projection.matrix.to(torch.float32, copy=True).square_()
        self._row_energies = squares.sum(dim=1)  # A row's rounding error grows with its norm.
        self._column_energies = squares.sum(dim=0)
        self._input_energies = torch.zeros_like(self._column_energies)  # Weighted by each token's importance.
        self.tokens: list[Tensor] = []

    def add(self, inputs: Tensor, gradient: Tensor) -> None:
        importance = gradient.square() @ self._row_energies
        self.tokens.append(importance)
        self._input_energies += importance @ inputs.square()

    def cost(self) -> float:
        """Estimates the KL that rounding would add, up to a common factor.

        It assumes channel scales, which like error feedback protect channels with large inputs.
        """
        inputs = self._input_energies
        columns = self._column_energies
        squares = channel_scales(inputs).square().to(inputs.device)
        return float((inputs / squares).mean() * (columns @ squares) / columns.sum().clamp_min(1e-30))
