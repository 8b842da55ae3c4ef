"""Finds the few matrices that must not be rounded to a narrow code.

Most models have a matrix that makes the huge activations of a text's first token, on which all later attention leans.
No gradient shows what an error there does. So the matrices whose inputs peak are suspects, and a forward pass with just
one of them rounded confirms or clears each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.quantize.float_layer import CalibrationSequence, FloatHead, FloatLayer, Product
from orbitquant.runtime.quantize.widths import Projections, stack_weights, stacks_of

# Is called with one projection's products, one for each sample, and replaces its matrix by the rounded one.
RoundProjection = Callable[[FloatLayer, Sequence[Product]], object]

_SUSPECT_PEAK = 30  # How many times a matrix's largest input must exceed the largest of a typical token.
_MOST_SUSPECTS = 4  # Each one takes a forward pass.
# Eight bits pay for a matrix whose rounding adds this many nats of KL, times its share of all weights. Below that,
# its further bits would do more as fifth bits elsewhere.
_OUTLIER_KL = 0.25


@dataclass(frozen=True)
class _Trial:
    """The samples as they come out when just one stack is rounded."""

    stack: Projections
    peak: float
    samples: list[CalibrationSequence]


def find_outliers(
    architecture: Architecture,
    loader: Loader,
    samples: Sequence[CalibrationSequence],
    round_projection: RoundProjection,
    advance: Callable[[int], None],
) -> list[Projections]:
    """Returns the stacks that need 8 bits. `samples` must be freshly embedded, and are not changed."""
    positions = max(len(sample.residual) for sample in samples)
    exact = _copies(samples)
    trials: list[_Trial] = []
    for spec in architecture.layers:
        layer = FloatLayer(spec, loader, positions)
        for trial in trials:
            for sample in trial.samples:
                list(layer.products(sample))
        layer_inputs = _copies(exact)
        peaks = _measure_peaks(layer, exact)
        del layer  # A trial loads the layer anew, since it overwrites a matrix.

        for stack, peak in peaks.items():
            if peak < _SUSPECT_PEAK or sum(trial.peak > peak for trial in trials) >= _MOST_SUSPECTS:
                continue
            trial = _Trial(stack, peak, _copies(layer_inputs))
            _run_rounded(FloatLayer(spec, loader, positions), trial, round_projection)
            trials = sorted([*trials, trial], key=lambda each: each.peak)[-_MOST_SUSPECTS:]
        advance(1)
    return _confirmed(architecture, loader, exact, trials)


def _copies(samples: Sequence[CalibrationSequence]) -> list[CalibrationSequence]:
    return [sample.copy() for sample in samples]


def _measure_peaks(layer: FloatLayer, samples: Sequence[CalibrationSequence]) -> dict[Projections, float]:
    """Advances the samples through a layer. Returns each stack's largest input, as a multiple of a median token's."""
    stacks = list(stacks_of(layer.spec))
    token_peaks: list[list[Tensor]] = [[] for _ in stacks]
    of_projection = {spec: parts for stack, parts in zip(stacks, token_peaks, strict=True) for spec in stack}
    for sample in samples:
        for product in layer.products(sample):
            if product.projection.spec in of_projection:
                of_projection[product.projection.spec].append(product.inputs.abs().amax(dim=1))
    ratios = [float(peaks.max() / peaks.median().clamp_min(1e-30)) for peaks in map(torch.cat, token_peaks)]
    return dict(zip(stacks, ratios, strict=True))


def _run_rounded(layer: FloatLayer, trial: _Trial, round_projection: RoundProjection) -> None:
    suspects = set(trial.stack)
    for products in zip(*map(layer.products, trial.samples), strict=True):
        if products[0].projection.spec in suspects:
            round_projection(layer, products)


def _confirmed(
    architecture: Architecture, loader: Loader, exact: Sequence[CalibrationSequence], trials: Sequence[_Trial]
) -> list[Projections]:
    """The stacks of those trials whose predictions are far from the exact ones."""
    if not trials:
        return []
    head = FloatHead(architecture, loader)
    divergences = torch.zeros(len(trials))
    for index, sample in enumerate(exact):
        expected = head.logits(sample.residual).log_softmax(dim=1)
        for number, trial in enumerate(trials):
            found = head.logits(trial.samples[index].residual).log_softmax(dim=1)
            divergences[number] += float(kl_div(found, expected, reduction="sum", log_target=True))
    mean_kls = divergences / sum(len(sample.residual) for sample in exact)

    all_weights = sum(stack_weights(stack) for layer in architecture.layers for stack in stacks_of(layer))
    limits = [_OUTLIER_KL * stack_weights(trial.stack) / all_weights for trial in trials]
    return [trial.stack for trial, kl, limit in zip(trials, mean_kls, limits, strict=True) if kl > limit]
