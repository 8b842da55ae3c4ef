"""Rounding with error feedback (GPTQ): given a layer's inputs, later columns make up for earlier ones' errors."""

from collections.abc import Iterable

import torch
from torch import Tensor

from orbitquant.codebook import Codebook
from orbitquant.packing import pack
from orbitquant.weights import Basis, Weight

_DAMPING = 0.03
# The scales to try, as multiples of a row's norm. Feedback spreads the values, so most rows do best above 1.
_SCALE_FACTORS = (0.97, 1.04, 1.12)
_BLOCK_COLUMNS = 128
_LEAST_NORM = 1e-30


def hessian_of(inputs: Iterable[Tensor]) -> Tensor:
    """X^T X [K, K] over all the inputs [tokens, K]. It is symmetric, so only its lower blocks are multiplied."""
    lower = torch.empty(0)
    for x in inputs:
        lower = lower if len(lower) else x.new_zeros(x.shape[1], x.shape[1])
        step = max(_BLOCK_COLUMNS, x.shape[1] // 8)
        for begin in range(0, x.shape[1], step):
            rows, columns = slice(begin, begin + step), slice(begin + step)
            lower[rows, columns].addmm_(x[:, rows].T, x[:, columns])
    return lower.tril_().add_(lower.tril(-1).T)


def round_with_feedback(matrix: Tensor, hessian: Tensor, basis: Basis, codebook: Codebook) -> Weight:
    """Quantizes W [N, K] to 4 bits with error feedback, given the Hessian of its inputs.

    Each row tries several scales, and keeps the one with the least output error on those inputs.
    """
    order, factor = _factored(basis.inputs(basis.inputs(hessian).T))
    rotated = basis.weights(matrix)
    columns, norms = rotated.T[order], rotated.norm(dim=1)
    best_codes = torch.zeros_like(columns, dtype=torch.uint8)
    best_scales, least_errors = torch.zeros_like(norms), torch.full_like(norms, torch.inf)
    for scale_factor in _SCALE_FACTORS:
        scales = (norms * scale_factor).bfloat16().float()
        codes, errors = _round_columns(columns / scales.clamp_min(_LEAST_NORM), factor, codebook)
        better = (errors := errors * scale_factor**2) < least_errors
        best_codes = torch.where(better, codes, best_codes)
        best_scales, least_errors = torch.where(better, scales, best_scales), errors.minimum(least_errors)
    return Weight(pack(best_codes[order.argsort()].T, 4), matrix.shape[1], best_scales.bfloat16(), codebook, basis)


def _factored(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the columns by falling input energy, and in that order the upper triangular U with U U^T = damped H."""
    # Cholesky gives each column in terms of those before it, and rounding needs those after: so factor in reverse.
    rising = hessian.diagonal().argsort(stable=True)
    hessian = hessian[rising[:, None], rising].div_(hessian.diagonal().mean().clamp_min(_LEAST_NORM))
    hessian.diagonal().add_(_DAMPING)
    return rising.flip(0), torch.linalg.cholesky(hessian).flip(0, 1)


def _round_columns(columns: Tensor, factor: Tensor, codebook: Codebook) -> tuple[Tensor, Tensor]:
    """Rounds the weights `columns` [K, N], overwriting them. Returns the codes [K, N] and each row's output error.

    With H = U U^T and U upper triangular, the error is the sum over j of (sum over i <= j of U_ij e_i)^2. Column j
    takes the code that makes term j smallest, given the errors e before it.
    """
    centroids, boundaries = codebook.centroids.to(columns.device), codebook.boundaries.to(columns.device)
    codes = torch.empty_like(columns, dtype=torch.int32)
    errors, total = columns, torch.zeros_like(columns[0])
    for begin in range(0, len(columns), _BLOCK_COLUMNS):
        block = slice(begin, begin + _BLOCK_COLUMNS)
        pivots = factor.diagonal()[block, None]
        feedback = factor[: block.stop, block].T / pivots
        targets = torch.addmm(columns[block], feedback[:, :begin], errors[:begin])
        for offset, target in enumerate(targets):
            column = begin + offset
            target.addmv_(errors[begin:column].T, feedback[offset, begin:column])
            torch.bucketize(target, boundaries, out_int32=True, out=codes[column])
            errors[column] -= centroids.index_select(0, codes[column])
        total += ((targets - centroids[codes[block]]) * pivots).square().sum(dim=0)
    return codes.to(torch.uint8), total
