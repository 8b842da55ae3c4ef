"""Rounding with error feedback (GPTQ): given a layer's inputs, later columns make up for earlier ones' errors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitquant.kernels.backend import Backend
from orbitquant.kernels.feedback_rounding import FeedbackRounding
from orbitquant.kernels.trellis_search import chain_order
from orbitquant.method.codebook import Codebook
from orbitquant.method.rotation import butterflies
from orbitquant.method.trellis import Trellis
from orbitquant.method.weights import Basis, Weight

_DAMPING = 0.01
_LEAST_NORM = 1e-30
_PLAIN_GROUP_COLUMNS = 512  # A search looks ahead only within its group. A larger one takes longer, and gains 1%.


@dataclass(frozen=True)
class Feedback:
    """How much work is spent, and how far the inputs are trusted."""

    # The Hessian H becomes (1 - pull) H + pull diag(H) before it is rotated. Otherwise errors would be pushed into
    # all the directions that a short text happens to leave out.
    pull: float
    group_columns: int  # A column makes up for errors only within its group, which has at most so many.
    # The scales to try, as multiples of a row's norm. Feedback spreads the values, so most rows do best above 1.
    scale_factors: tuple[float, ...]


def round_with_feedback(
    matrix: Tensor,
    inputs: Tensor,
    energies: Tensor,
    basis: Basis,
    codebook: Codebook | Trellis,
    feedback: Feedback,
    backend: Backend,
) -> Weight:
    """Quantizes W [N, K], given its inputs [tokens, K] and the diagonal [K] that their Hessian is pulled toward.

    The float32 matrix is overwritten with its rounded values. Each row keeps the scale with the least output error.
    """
    width = matrix.shape[1]
    groups = math.ceil(width / feedback.group_columns)
    group_size = math.ceil(width / groups)  # The groups are as even as can be.
    column_order = matrix.new_empty(width, dtype=torch.int32)
    factors = matrix.new_zeros(width, group_size)
    for begin, hessian in _hessians(inputs, energies, basis, feedback.pull, group_size):
        if isinstance(codebook, Trellis):
            order = chain_order(len(hessian)).to(hessian.device)
        else:
            order = hessian.diagonal().argsort(stable=True).flip(0)  # The columns with the largest inputs go first.
        group = slice(begin, begin + len(order))
        column_order[group] = begin + order
        factors[group, : len(order)] = _factor(hessian, order)
    op = FeedbackRounding(matrix, basis, codebook, column_order, factors, feedback.scale_factors)
    backend.record([op])()
    return op.result()


def round_to_trellis(matrix: Tensor, basis: Basis, trellis: Trellis, backend: Backend) -> Weight:
    """Quantizes W [N, K] with the least squared error, as if its inputs were uncorrelated."""
    width = matrix.shape[1]
    columns = torch.arange(width, dtype=torch.int32).split(_PLAIN_GROUP_COLUMNS)
    order = torch.cat([group[chain_order(len(group))] for group in columns]).to(matrix.device)
    factors = torch.eye(_PLAIN_GROUP_COLUMNS, device=matrix.device).repeat(len(columns), 1)[:width]
    op = FeedbackRounding(matrix.to(torch.float32, copy=True).contiguous(), basis, trellis, order, factors, (1.0,))
    backend.record([op])()
    return op.result()


def _hessians(inputs: Tensor, energies: Tensor, basis: Basis, pull: float, size: int) -> Iterator[tuple[int, Tensor]]:
    """Each group's first column and the pulled Hessian of its rotated inputs, with a mean diagonal near 1."""
    rotation = basis.rotation
    device = energies.device
    if basis.channel_scales is not None:
        energies = energies / basis.channel_scales.to(device).square()
    mean = float(energies.mean().clamp_min(_LEAST_NORM))
    # Within a block of the rotation, a diagonal matrix turns into one whose entry (i, j) depends only on i xor j: it
    # is the diagonal's own transform there. Between blocks, i xor j is too large, and finds the padding.
    spectrum = butterflies(energies[rotation.permutation.to(device)][None] / mean, rotation.block)
    spectrum = pad(spectrum.view(-1, rotation.block) * (pull / rotation.block), (0, 1))
    rotated = basis.inputs(inputs)
    for begin in range(0, len(energies), size):
        group_inputs = rotated[:, begin : begin + size]
        columns = begin + torch.arange(group_inputs.shape[1], device=device)
        xors = (columns[:, None] ^ columns).clamp_max_(rotation.block)
        pulled = spectrum[columns // rotation.block].gather(1, xors)
        yield begin, pulled.addmm_(group_inputs.T, group_inputs, alpha=(1 - pull) / mean)


def _factor(hessian: Tensor, order: Tensor) -> Tensor:
    """The lower triangular L with L^T L = damped H, for the columns in this order."""
    # Cholesky gives each column in terms of those before it, and rounding needs those after: so factor in reverse.
    backwards = order.flip(0)
    hessian = hessian.index_select(0, backwards).index_select(1, backwards)
    hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean().clamp_min(1))
    factor: Tensor = torch.linalg.cholesky(hessian)
    return factor.T.flip(0, 1)
