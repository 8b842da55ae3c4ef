"""Quantizes a model a layer at a time, while sample sequences pass through it in float32."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from orbitquant.checkpoint import ACTIVATIONS, Checkpoint, Linear
from orbitquant.error_feedback import InputStatistics
from orbitquant.kernels.backend import TorchBackend
from orbitquant.kernels.matmul import Combine
from orbitquant.kernels.op import Op
from orbitquant.rounding import channel_scales, round_to_int8
from orbitquant.runtime.architecture import Architecture, LayerSpec, Projection
from orbitquant.runtime.forward import make_rows
from orbitquant.runtime.layer import Attend, Layer, PromptSpan, rope_table
from orbitquant.runtime.network import Embedding
from orbitquant.runtime.projector import LoadedNorm, Loader, Projects
from orbitquant.runtime.quantize.nearest import NearestRounding
from orbitquant.runtime.workspace import Workspace
from orbitquant.weights import Weight

Weights = dict[Linear, Weight]


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence between two layers."""

    residual: Tensor  # [tokens, width]; a layer advances it in place.
    attend: Callable[[Layer], Attend]

    def copy(self) -> "Sample":
        return Sample(self.residual.clone(), self.attend)


def causal_attention(rows: Tensor, span: PromptSpan, layer: Layer) -> Attend:
    def attend(qkv: Tensor, queries: Tensor, out: Tensor) -> list[Op]:
        cache = layer.empty_cache(1, len(rows), torch.float32)
        return [layer.append(rows, qkv, cache, queries), layer.attention(rows, queries, cache, out, span)]

    return attend


@dataclass(frozen=True, eq=False)
class _Arrival(Op):
    """Marks the place in a layer's ops where a projection's input is ready."""

    x: Tensor
    out: Tensor
    combine: Combine

    def reference(self) -> None:
        pass


@dataclass
class _Gate:
    """Stands in for a projector, so that its weights can be chosen once its inputs are known."""

    projector: Projects

    def ops(self, x: Tensor, out: Tensor, work: Workspace, combine: Combine = Combine.STORE) -> Iterator[Op]:
        yield _Arrival(x, out, combine)
        yield from self.projector.ops(x, out, work, combine)


def _run_to_next_gate(ops: Iterator[Op]) -> _Arrival | None:
    for op in ops:
        if isinstance(op, _Arrival):
            return op
        op.reference()
    return None


class _Replaced(Checkpoint):
    def __init__(self, source: Checkpoint, weights: Weights) -> None:
        super().__init__(source.files)
        self._weights = weights

    def weight(self, linear: Linear) -> Weight:
        weight = self._weights[linear]
        assert weight.basis is not None
        return Weight.dense(weight.basis.original_weights(weight.dequantize()))


class Calibration:
    def __init__(self, architecture: Architecture, nearest: NearestRounding, *, feedback: bool) -> None:
        """Without `feedback`, inputs only choose the channel scales."""
        self._architecture, self._nearest, self._feedback = architecture, nearest, feedback
        self._backend = TorchBackend(nearest.device, torch.float32)
        self.loader = Loader(nearest.source, self._backend, ACTIVATIONS["none"])

    def embed(self, sequences: Sequence[Sequence[int]]) -> list[Sample]:
        architecture, device = self._architecture, self._backend.device
        table = self._nearest.source.weight(architecture.embedding)
        samples = []
        for ids in sequences:
            own_rows = Embedding(architecture, table.select(torch.tensor(ids)), self.loader)
            rows = make_rows(range(len(ids)), span := PromptSpan(0, 0)).to(device)
            residual = torch.empty(len(ids), architecture.width, device=device)
            own_rows.op(rows, residual).reference()
            samples.append(Sample(residual, partial(causal_attention, rows, span)))
        return samples

    def layer(self, spec: LayerSpec, exact: list[Sample], rounded: list[Sample], positions: int) -> Weights:
        """Quantize a layer and pass the samples through it: `exact` through the source, `rounded` through the result.

        `rounded` is used only with feedback. No sample reaches past `positions`.
        """
        layer = Layer(spec, self.loader, rope_table(spec.attention.rope, positions, self._backend.device))
        gates = {projection: _Gate(projector) for projection, projector in layer.projectors.items()}
        layer.projectors = dict(gates)

        def passes(samples: list[Sample]) -> list[Iterator[Op]]:
            return [
                layer.ops(s.residual, Workspace(len(s.residual), s.residual.device), s.attend(layer)) for s in samples
            ]

        def advance(streams: list[Iterator[Op]]) -> list[_Arrival]:
            return list(filter(None, map(_run_to_next_gate, streams)))

        exact_passes, rounded_passes = passes(exact), passes(rounded if self._feedback else [])
        exact_arrivals, arrivals = advance(exact_passes), advance(rounded_passes)
        weights: Weights = {}
        for projection in spec.projections:
            if self._feedback:
                weights |= self._round_with_feedback(projection, exact_arrivals, arrivals)
            else:
                weights |= self.round_nearest(projection, [arrival.x for arrival in exact_arrivals])
            exact_arrivals = advance(exact_passes)
            if self._feedback:
                loader = Loader(_Replaced(self._nearest.source, weights), self._backend, ACTIVATIONS["none"])
                gates[projection].projector = layer.load_projector(projection, loader)
                arrivals = advance(rounded_passes)
        return weights

    def round_nearest(self, projection: Projection, inputs: list[Tensor]) -> Weights:
        energies = torch.stack([x.square().sum(dim=0) for x in self._normalized(projection, inputs)]).sum(dim=0)
        basis = self._nearest.basis(projection.inputs, channel_scales(energies))
        return {linear: self._nearest.weight(linear, basis) for linear in projection.linears}

    def _normalized(self, projection: Projection, inputs: list[Tensor]) -> Iterator[Tensor]:
        norm = LoadedNorm(projection.norm, self.loader) if projection.norm else None
        for x in inputs:
            if norm:
                (op := norm.op(x, torch.empty_like(x))).reference()
            yield op.out if norm else x

    def _round_with_feedback(self, projection: Projection, exact: list[_Arrival], rounded: list[_Arrival]) -> Weights:
        """The target is the source's output, from the inputs that the quantized model really gives this projection."""
        matrix = torch.cat([self._nearest.matrix(linear) for linear in projection.linears]).float()
        width = projection.inputs
        hessian = matrix.new_zeros(width, width)
        narrow = len(matrix) <= width
        shortfall = matrix.new_zeros(len(matrix) if narrow else width, width)
        pairs = zip(
            *(self._normalized(projection, [a.x for a in arrivals]) for arrivals in (exact, rounded)), strict=True
        )
        for (wanted, x), exact_arrival, arrival in zip(pairs, exact, rounded, strict=True):
            if os.environ.get("TOKW") and not projection.norm:
                pass
            hessian.addmm_(x.T, x)
            missing = (wanted - x) @ matrix.T if narrow else wanted - x
            if narrow and arrival.combine is Combine.ADD:
                missing += float(os.environ.get("RES", 1)) * (exact_arrival.out - arrival.out)
            shortfall.addmm_(missing.T, x)

        basis = self._nearest.basis(width, None if os.environ.get("NOCS") else channel_scales(hessian.diagonal()))
        statistics = InputStatistics(hessian, basis)
        correction = statistics.fit(shortfall)
        target = basis.weights(matrix) + float(os.environ.get("ALPHA", 0.5)) * (
            correction if narrow else matrix @ correction
        )
        weight = statistics.round(target, self._nearest.codebook(width, 4))
        weights, begin = {}, 0
        for linear in projection.linears:
            rows = slice(begin, begin := begin + linear.outputs)
            weights[linear] = weight.select(rows)
            import re

            if re.search(os.environ.get("INT8", "$^"), linear.name):
                weights[linear] = round_to_int8(basis.original_weights(target[rows]), basis)
        return weights
