"""Quantizes a model a layer at a time, while sample sequences pass through it."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from orbitquant.checkpoint import ACTIVATIONS, Linear
from orbitquant.error_feedback import hessian_of, round_with_feedback
from orbitquant.kernels.backend import TorchBackend
from orbitquant.kernels.op import Op
from orbitquant.rounding import channel_scales
from orbitquant.runtime.families.architecture import Architecture, LayerSpec, ProjectionSpec
from orbitquant.runtime.network.layer import Attend, Layer, PromptSpan
from orbitquant.runtime.network.network import Embedding
from orbitquant.runtime.network.projection import LoadedNorm, Loader
from orbitquant.runtime.quantize.float_layer import CalibrationSequence, FloatLayer, Product, normalized
from orbitquant.runtime.quantize.nearest import NearestRounding
from orbitquant.runtime.quantize.sensitivity import Sensitivity
from orbitquant.weights import Weight

Weights = dict[Linear, Weight]


def _attend_causally(rows: Tensor, span: PromptSpan, layer: Layer) -> Attend:
    def attend(qkv: Tensor, queries: Tensor, out: Tensor) -> list[Op]:
        cache = layer.empty_cache(1, len(rows), torch.float32)
        return [layer.append(rows, qkv, cache, queries), layer.attention(rows, queries, cache, out, span)]

    return attend


class Calibration:
    def __init__(self, architecture: Architecture, nearest: NearestRounding, *, feedback: bool) -> None:
        """With `feedback`, layers are rounded with error feedback. Without, inputs only choose channel scales."""
        self._architecture, self._nearest, self._feedback = architecture, nearest, feedback
        self.loader = Loader(nearest.source, TorchBackend(nearest.device, torch.float32), ACTIVATIONS["none"])
        self.sensitivity = Sensitivity()  # Until it is measured, all tokens and matrices count alike.

    def embed(self, sequences: Sequence[Sequence[int]]) -> list[CalibrationSequence]:
        architecture, device = self._architecture, self._nearest.device
        table = self._nearest.source.weight(architecture.embedding)
        samples = []
        for ids in sequences:
            own_rows = Embedding(architecture, table.select(torch.tensor(ids)), self.loader)
            span = PromptSpan(0, 0)
            rows = span.rows(range(len(ids))).to(device)
            residual = torch.empty(len(ids), architecture.width, device=device)
            own_rows.op(rows, residual).reference()
            samples.append(CalibrationSequence(residual, partial(_attend_causally, rows, span)))
        return samples

    def layer(self, spec: LayerSpec, samples: Sequence[CalibrationSequence], positions: int) -> Weights:
        """Quantizes a layer and advances the samples through it. No sample may reach past `positions`."""
        layer, weights = FloatLayer(spec, self.loader, positions), Weights()
        for products in zip(*map(layer.products, samples), strict=True):
            if self._feedback:
                weights |= self._round_with_feedback(products)
            else:
                weights |= self._round_scaled(products[0].projection.spec, (product.inputs for product in products))
        return weights

    def head(self, samples: Sequence[CalibrationSequence]) -> Weights:
        head = self._architecture.head
        norm = LoadedNorm(head.norm, self.loader) if head.norm else None
        return self._round_scaled(head, (normalized(sample.residual, norm) for sample in samples))

    def _round_scaled(self, projection: ProjectionSpec, inputs: Iterable[Tensor]) -> Weights:
        energies = torch.stack([x.square().sum(dim=0) for x in inputs]).sum(dim=0)
        basis = self._nearest.basis(projection.inputs, channel_scales(energies))
        return {linear: self._nearest.weight(linear, basis) for linear in projection.linears}

    def _round_with_feedback(self, products: Sequence[Product]) -> Weights:
        """Quantizes the projection that these products share, and replaces its float matrix with the result.

        The products then run on the rounded weights, so later ones are calibrated on the inputs they will really get.
        """
        projection, nearest = products[0].projection, self._nearest
        spec, fine = projection.spec, self.sensitivity.most_sensitive
        weights = {linear: nearest.int8(linear) for linear in spec.linears if linear in fine}
        if coarse := [linear for linear in spec.linears if linear not in fine]:
            hessian = hessian_of(self.sensitivity.weighted(spec, [product.inputs for product in products]))
            matrix = torch.cat([nearest.matrix(linear) for linear in coarse])
            stacked = round_with_feedback(matrix, hessian, nearest.basis(spec.inputs), nearest.codebook(spec.inputs, 4))
            begin = 0
            for linear in coarse:
                weights[linear] = stacked.select(slice(begin, begin := begin + linear.outputs))
        rounded = torch.cat([weights[linear].dequantize() for linear in spec.linears])
        projection.matrix = nearest.basis(spec.inputs).original_weights(rounded).to(projection.matrix.dtype)
        return weights
