"""Which modules run as one matrix, and in which order of rows. The loader and the quantizer's output both follow it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orbitquant.formats.checkpoint import Stack
from orbitquant.formats.layouts import TILE_ROWS
from orbitquant.kernels.matmul import gated_row_order
from orbitquant.kernels.op import round_up
from orbitquant.method.weights import Weight
from orbitquant.runtime.families.layer_specs import ExpertsSpec, ProjectionSpec


def can_stack(weights: Sequence[Weight]) -> bool:
    """Whether the weights are all quantized alike, and so can run as one matrix."""
    return all(weights[0].same_kind(weight) for weight in weights)


def projection_stacks(spec: ProjectionSpec, weights: Sequence[Weight], output_order: Tensor | None) -> list[Stack]:
    """One stack if the projection's modules are quantized alike, and otherwise one for each module.

    With `output_order`, element j of the projection's result is its channel `output_order[j]`.
    """
    gates_first = spec.row_order()  # A tensor only if the checkpoint's rows must be reordered.
    if can_stack(weights):
        if spec.gated:
            return [Stack(spec.linears, _gated_order(spec.outputs, output_order))]
        if output_order is None and isinstance(gates_first, Tensor):
            return [Stack(spec.linears, gates_first)]
        return [Stack(spec.linears, output_order)]

    stacks = [Stack((linear,), output_order) for linear in spec.linears]
    if isinstance(gates_first, Tensor):
        first = spec.linears[0]
        stacks[0] = Stack((first,), gates_first[: first.outputs])
    return stacks


def experts_up_stack(spec: ExpertsSpec, output_order: Tensor) -> Stack:
    """Every expert's gate and up matrices, one expert after another."""
    inner = spec.mlps[0].up.outputs
    linears = tuple(linear for mlp in spec.mlps for linear in mlp.up.linears)
    return Stack(linears, _for_each_expert(_gated_order(inner, output_order), len(spec.mlps), 2 * inner))


def experts_down_stack(spec: ExpertsSpec) -> Stack:
    """Every expert's down matrix. Each is filled up to whole tiles by repeating its last row."""
    width = spec.mlps[0].down.outputs
    linears = tuple(mlp.down.linears[0] for mlp in spec.mlps)
    if width % TILE_ROWS == 0:
        return Stack(linears)
    padded = torch.arange(round_up(width, TILE_ROWS)).clamp_max(width - 1)
    return Stack(linears, _for_each_expert(padded, len(spec.mlps), width))


def _gated_order(width: int, output_order: Tensor | None) -> Tensor:
    """The row order of a gated matrix whose `width` outputs come in `output_order`, as indices into [gate; up]."""
    order = gated_row_order(width)
    if output_order is None:
        return order
    return torch.cat([output_order, output_order + width])[order]


def _for_each_expert(order: Tensor, experts: int, rows_each: int) -> Tensor:
    """Repeats one expert's row order for all of them, as indices into their concatenated rows."""
    first_rows = torch.arange(experts) * rows_each
    return (first_rows[:, None] + order).flatten()
