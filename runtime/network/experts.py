"""A mixture of experts on a back end: the router, and all experts' matrices stacked so that one op can choose."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitquant.errors import InputError
from orbitquant.kernels.experts import ExpertMatmul, Route, Routing
from orbitquant.kernels.matmul import Matmul
from orbitquant.kernels.op import Op
from orbitquant.method.weights import Basis, Weight
from orbitquant.runtime.families.layer_specs import ExpertsSpec
from orbitquant.runtime.network.projection import (
    InputQuantizer,
    LoadedNorm,
    Loader,
    padded_bias,
    rotation_and_scales,
    scaled,
)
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
        self._bias = None
        if spec.router_bias:
            self._bias = padded_bias(pad(loader.vector(spec.router_bias), (0, weight.rows - len(spec.mlps))))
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
        yield Matmul(self._quantizer.output(work), self.matrix, logits, self._bias, precise=True, batch_invariant=True)
        yield Route(logits[:, : len(self._spec.mlps)], self._spec.among_chosen, self._expert_scales, self.routing(work))


def load_biases(spec: ExpertsSpec, loader: Loader) -> tuple[Tensor, Tensor]:
    """The experts' biases: [experts, gates | ups] of their up projections, and [experts, width] of their down ones."""
    assert spec.biases
    up, down = map(loader.vector, spec.biases)
    if spec.interleaved:
        up = torch.cat([up[:, 0::2], up[:, 1::2]], dim=1)
    return up, down


def folds_channel_scales(spec: ExpertsSpec) -> bool:
    """Whether each down matrix may have channel scales. They are divided out of the rows of its expert's up matrix."""
    return not (spec.clamp or spec.biases)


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
            if folds_channel_scales(spec):
                if down.basis and shared_basis is None:
                    shared_basis = Basis(rotation)
                # All slots are prepared alike for the down matrices. So an expert's own scales are divided out here.
                gate = gate.times(torch.ones(gate.rows))
                up = up.times(1 / channel_scales)
                down = replace(down, basis=shared_basis)
            ups += [gate, up]
            downs.append(down)
        if not can_stack(ups) or not can_stack(downs):
            raise InputError("a layer's experts are not all quantized alike. Quantize the model again from its source.")

        # As in a dense MLP, the up matrices' rows come in the order of the down matrices' rotation.
        up_stack = experts_up_stack(spec, rotation.permutation)
        down_stack = experts_down_stack(spec)
        self._up = loader.matrix(up_stack, ups)
        self._down = loader.matrix(down_stack, downs)
        self._up_bias = None
        self._down_bias = None
        if spec.biases:
            up_bias, down_bias = load_biases(spec, loader)
            self._up_bias = up_bias.flatten()[up_stack.row_indices()]
            self._down_bias = down_bias.flatten()[down_stack.row_indices()]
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
        yield ExpertMatmul(
            self._up_quantizer.output(work),
            self._up,
            routing,
            inner,
            up.activation,
            gated=True,
            bias=self._up_bias,
            clamp=self._spec.clamp,
        )
        yield from self._down_quantizer.ops(inner, slot_work)
        yield ExpertMatmul(self._down_quantizer.output(slot_work), self._down, routing, out, bias=self._down_bias)
