"""Quantizes a model a layer at a time, while sample sequences pass through it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from orbitquant.checkpoint import ACTIVATIONS, Linear
from orbitquant.error_feedback import hessian_of, round_with_feedback
from orbitquant.kernels.backend import TorchBackend
from orbitquant.kernels.cache import Cache
from orbitquant.rounding import channel_scales
from orbitquant.runtime.families.architecture import Architecture, LayerSpec, ProjectionSpec
from orbitquant.runtime.network.layer import Layer
from orbitquant.runtime.network.mixers import MixTokens, PromptSpan, RecurrentMixer
from orbitquant.runtime.network.network import Embedding, LayerInputs
from orbitquant.runtime.network.projection import LoadedNorm, Loader
from orbitquant.runtime.network.workspace import Workspace
from orbitquant.runtime.quantize.float_layer import (
    CalibrationSequence,
    FloatLayer,
    FloatProjection,
    Product,
    normalized,
    run_observed,
)
from orbitquant.runtime.quantize.nearest import NearestRounding
from orbitquant.runtime.quantize.sensitivity import Sensitivity
from orbitquant.weights import Weight

Weights = dict[Linear, Weight]


_PRIOR_TOKENS = 32  # An expert's channel scales assume so many even tokens beside those that it has seen.


class _CausalMixing:
    """Runs each layer's mixer over one whole sequence."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows
        self._shared_caches: dict[str, Cache] = {}

    def __call__(self, layer: Layer) -> MixTokens:
        mixer, rows, span = layer.mixer, self._rows, PromptSpan(0, 0)
        if isinstance(mixer, RecurrentMixer):
            return partial(mixer.ops, rows, torch.zeros(1, mixer.state_size, device=rows.device), span)
        name = mixer.spec.shared_cache
        if name and not mixer.spec.stores:
            return partial(mixer.ops, rows, self._shared_caches[name], span)
        cache = mixer.empty_cache(1, len(rows), torch.float32)
        if name:  # Gradients go through one layer at a time, so later layers get it detached.
            self._shared_caches[name] = replace(cache, keys=cache.keys.detach(), values=cache.values.detach())
        return partial(mixer.ops, rows, cache, span)


class Calibration:
    def __init__(self, architecture: Architecture, nearest: NearestRounding, *, feedback: bool) -> None:
        """With `feedback`, layers are rounded with error feedback. Without, inputs only choose channel scales."""
        self._architecture, self._nearest, self._feedback = architecture, nearest, feedback
        self.loader = Loader(nearest.source, TorchBackend(nearest.device, torch.float32), ACTIVATIONS["none"])
        self.sensitivity = Sensitivity()  # Until it is measured, all tokens and matrices count alike.

    def embed(self, sequences: Sequence[Sequence[int]]) -> list[CalibrationSequence]:
        architecture, loader, device = self._architecture, self.loader, self._nearest.device
        samples = []
        for table, rows in self._own_rows(architecture.embedding, sequences):
            residual = torch.empty(len(rows), architecture.width, device=device)
            embedding = Embedding.of_tokens(architecture, table, loader.backend.matrix(table), loader)
            embedding.op(rows, residual).reference()
            samples.append(CalibrationSequence(residual, _CausalMixing(rows)))
        if (spec := architecture.layer_inputs) is None:
            return samples
        projection, takers = FloatProjection(spec.projection, loader), [each.own_input for each in architecture.layers]
        for index, (table, rows) in enumerate(self._own_rows(spec.table, sequences)):
            inputs, work = torch.empty(len(rows), table.columns, device=device), Workspace(len(rows), device)
            ops = LayerInputs(spec, loader, table, projection).ops(rows, samples[index].residual, inputs, work)
            list(run_observed(ops))
            own_inputs = dict(zip(filter(None, takers), inputs.chunk(len(takers), dim=1), strict=True))
            samples[index] = replace(samples[index], own_inputs=own_inputs)
        return samples

    def _own_rows(self, linear: Linear, sequences: Sequence[Sequence[int]]) -> Iterator[tuple[Weight, Tensor]]:
        """For each sequence, a table of just its tokens, and the rows that read that table from top to bottom."""
        table = self._nearest.source.weight(linear)
        for ids in sequences:
            yield table.select(torch.tensor(ids)), PromptSpan(0, 0).rows(range(len(ids))).to(self._nearest.device)

    def layer(self, spec: LayerSpec, samples: Sequence[CalibrationSequence], positions: int) -> Weights:
        """Quantizes a layer and advances the samples through it. No sample may reach past `positions`."""
        layer, weights = FloatLayer(spec, self.loader, positions), Weights()
        for products in zip(*map(layer.products, samples), strict=True):
            projection = products[0].projection.spec
            is_expert = projection not in layer.projections
            if self._feedback:
                weights |= self._round_with_feedback(products, is_expert=is_expert)
            elif is_expert:
                weights |= self._round_scaled(projection, _expert_energies(products))
            else:
                weights |= self._round_scaled(projection, _energies(product.inputs for product in products))
        return weights

    def layer_inputs(self, samples: Sequence[CalibrationSequence]) -> Iterator[tuple[Linear, Weight]]:
        """The matrices that make each layer's own input, if there are any. The samples must be freshly embedded."""
        if spec := self._architecture.layer_inputs:
            yield spec.table, self._nearest.weight(spec.table)
            yield from self._round_scaled(spec.projection, _energies(sample.residual for sample in samples)).items()

    def head(self, samples: Sequence[CalibrationSequence]) -> Weights:
        head = self._architecture.head
        norm = LoadedNorm(head.norm, self.loader) if head.norm else None
        return self._round_scaled(head, _energies(normalized(sample.residual, norm) for sample in samples))

    def _round_scaled(self, projection: ProjectionSpec, energies: Tensor) -> Weights:
        basis = self._nearest.basis(projection.inputs, channel_scales(energies))
        return {linear: self._nearest.weight(linear, basis) for linear in projection.linears}

    def _round_with_feedback(self, products: Sequence[Product], *, is_expert: bool) -> Weights:
        """Quantizes the projection that these products share, and replaces its float matrix with the result.

        The products then run on the rounded weights, so later ones are calibrated on the inputs they will really get.
        """
        projection, nearest = products[0].projection, self._nearest
        spec, fine = projection.spec, self.sensitivity.most_sensitive
        weights = {linear: nearest.int8(linear) for linear in spec.linears if linear in fine}
        if coarse := [linear for linear in spec.linears if linear not in fine]:
            hessian = hessian_of(self.sensitivity.weighted(spec, [product.inputs for product in products]))
            if is_expert:
                _make_up_for_few_tokens(hessian, products)
            matrix = torch.cat([nearest.matrix(linear) for linear in coarse])
            stacked = round_with_feedback(matrix, hessian, nearest.basis(spec.inputs), nearest.codebook(spec.inputs, 4))
            begin = 0
            for linear in coarse:
                weights[linear] = stacked.select(slice(begin, begin := begin + linear.outputs))
        rounded = torch.cat([weights[linear].dequantize() for linear in spec.linears])
        projection.matrix = nearest.basis(spec.inputs).original_weights(rounded).to(projection.matrix.dtype)
        return weights


def _energies(inputs: Iterable[Tensor]) -> Tensor:
    return torch.stack([x.square().sum(dim=0) for x in inputs]).sum(dim=0)


def _count_tokens(products: Sequence[Product]) -> int:
    return sum(len(product.inputs) for product in products)


def _expert_energies(products: Sequence[Product]) -> Tensor:
    """Each channel's energy for an expert, which may have seen few tokens or none.

    All experts' up projections read one prepared input, so they go by all tokens. A down projection goes by its own.
    """
    if pooled := [product.pooled_energies for product in products if product.pooled_energies is not None]:
        return torch.stack(pooled).sum(dim=0)
    own, count = _energies(product.inputs for product in products), _count_tokens(products)
    return own + (own.mean() * _PRIOR_TOKENS / count if count else 1)


def _make_up_for_few_tokens(hessian: Tensor, products: Sequence[Product]) -> None:
    """Adds uncorrelated tokens, a quarter as many as there are channels, so that the rounding fits no accident."""
    energies, count = _expert_energies(products), _count_tokens(products)
    per_token = hessian.diagonal().mean() / count if count else 1.0
    hessian.diagonal().add_(energies / energies.mean().clamp_min(1e-30) * per_token * len(hessian) / 4)
