"""A mixture of experts on a back end: the router, and all experts' matrices stacked so that one op can choose."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.kernels.experts import ExpertMatmul, Route, Routing
from orbitquant.kernels.matmul import Matmul
from orbitquant.kernels.op import Op
from orbitquant.method.weights import Basis, Weight
from orbitquant.runtime.families.architecture import ExpertsSpec
from orbitquant.runtime.network.projection import InputQuantizer, LoadedNorm, Loader, rotation_and_scales, scaled
from orbitquant.runtime.network.stacks import can_stack, experts_down_stack, experts_up_stack
from orbitquant.runtime.network.workspace import Workspace


class Router:
    """Chooses each row's experts.

    Its weights and its input stay unquantized, since a small error can send a token to another expert.
    """

    def __init__(self, spec: ExpertsSpec, loader: Loader) -> None:
        self._spec = spec
        rows = [loader.vector(spec.router)]
        if spec.shared_gate:
            rows.append(loader.vector(spec.shared_gate))
        weight = Weight.dense(torch.cat(rows))
        self._quantizer = InputQuantizer(
            weight, LoadedNorm(spec.router_norm, loader) if spec.router_norm else None, loader
        )
        self.matrix = scaled(loader.backend.matrix(weight), spec.router_scale)
        if spec.expert_scales:
            scales = loader.vector(spec.expert_scales)
        else:
            scales = self.matrix.scales.new_ones(len(spec.mlps))
        self._expert_scales = scales * spec.scale

    def routing(self, work: Workspace) -> Routing:
        """The buffers that `ops` writes the choices to."""
        return work.routing(self._spec.chosen, len(self._spec.mlps))

    def ops(self, x: Tensor, logits: Tensor, work: Workspace) -> Iterator[Op]:
        """Yields the ops that route x [rows, width].

        They also fill `logits`, which has a column for each expert, and then one for any shared expert.
        """
        yield from self._quantizer.ops(x.detach(), work)
        yield Matmul(self._quantizer.output(work), self.matrix, logits, precise=True, batch_invariant=True)
        yield Route(logits[:, : len(self._spec.mlps)], self._spec.among_chosen, self._expert_scales, self.routing(work))


class ExpertsLike(Protocol):
    """The interface that a layer needs from its experts. Calibration substitutes ones that it can observe."""

    def ops(self, x: Tensor, routing: Routing, out: Tensor, work: Workspace) -> Iterator[Op]:
        """Yields the ops that take x [rows, width] through the chosen experts, into out [rows * chosen, width]."""


class Experts:
    """A layer's experts on a back end, stacked into one up matrix and one down matrix."""

    def __init__(self, spec: ExpertsSpec, loader: Loader) -> None:
        self._spec = spec
        ups: list[Weight] = []
        downs: list[Weight] = []
        shared_basis: Basis | None = None
        for mlp in spec.mlps:
            gate, up = map(loader.checkpoint.outline, mlp.up.linears)
            down = loader.checkpoint.outline(mlp.down.linears[0])
            rotation, channel_scales = rotation_and_scales(down)
            if down.basis and shared_basis is None:
                shared_basis = Basis(rotation)
            # All slots are prepared alike for the down matrices. So an expert's own channel scales are divided out here.
            ups += [gate.times(torch.ones(gate.rows)), up.times(1 / channel_scales)]
            downs.append(replace(down, basis=shared_basis))
        if not can_stack(ups) or not can_stack(downs):
            raise InputError("a layer's experts are not all quantized alike. Quantize the model again from its source.")

        # As in a dense MLP, the up matrices' rows come in the order of the down matrices' rotation.
        self._up = loader.matrix(experts_up_stack(spec, rotation.permutation), ups)
        self._down = loader.matrix(experts_down_stack(spec), downs)
        norm = spec.mlps[0].up.norm
        self._up_quantizer = InputQuantizer(ups[0], LoadedNorm(norm, loader) if norm else None, loader)
        self._down_quantizer = InputQuantizer(downs[0], None, loader, permuted=True)

    @property
    def nbytes(self) -> int:
        return self._up.nbytes + self._down.nbytes

    def ops(self, x: Tensor, routing: Routing, out: Tensor, work: Workspace) -> Iterator[Op]:
        """See `ExpertsLike.ops`."""
        up = self._spec.mlps[0].up
        slot_work = work.for_slots(self._spec.chosen)
        inner = slot_work.floats("inner", up.outputs)
        yield from self._up_quantizer.ops(x, work)
        yield ExpertMatmul(self._up_quantizer.output(work), self._up, routing, inner, up.activation, gated=True)
        yield from self._down_quantizer.ops(inner, slot_work)
        yield ExpertMatmul(self._down_quantizer.output(slot_work), self._down, routing, out)
