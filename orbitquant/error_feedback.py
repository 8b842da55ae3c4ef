"""Rounding that knows a layer's inputs (GPTQ): later columns make up for the errors of earlier ones."""

import os

import torch
from torch import Tensor

from orbitquant.codebook import Codebook
from orbitquant.packing import pack
from orbitquant.weights import Basis, Weight

DAMPING = float(os.environ.get("DAMP", 0.01))
_SCALE_FACTORS = eval(os.environ.get("FACTORS", "(1.05,)"))
_BLOCK_COLUMNS = 128
_LEAST_NORM = 1e-30


class InputStatistics:
    """The Hessian H = X^T X [K, K] of some inputs, rotated, damped and factored, with the loudest column first."""

    def __init__(self, hessian: Tensor, basis: Basis) -> None:
        self.basis = basis
        rotated = basis.inputs(basis.inputs(hessian).T)
        rotated /= (unit := rotated.diagonal().mean().clamp_min(_LEAST_NORM))
        self._unit = unit
        # Cholesky gives each column in terms of those before it, and rounding needs those after: so factor in reverse.
        self._reverse_order = rotated.diagonal().argsort(stable=True)
        rotated = rotated[self._reverse_order][:, self._reverse_order]
        rotated.diagonal().add_(DAMPING)
        self._lower = torch.linalg.cholesky(rotated)

    def fit(self, correlations: Tensor) -> Tensor:
        """The rotated weights [N, K] that best give outputs Y from these inputs, for correlations = Y^T X."""
        right = self.basis.inputs(correlations)[:, self._reverse_order].T / self._unit
        return torch.cholesky_solve(right, self._lower).T[:, self._reverse_order.argsort()]

    def round(self, rotated: Tensor, codebook: Codebook) -> Weight:
        """Round rotated weights [N, K]. Each row tries several scales and keeps the one with the least output error."""
        order, factor = self._reverse_order.flip(0), self._lower.flip(0, 1)
        columns = rotated.T[order]
        norms = rotated.norm(dim=1)
        centroids = codebook.centroids.to(rotated.device)
        best_codes = torch.zeros_like(columns, dtype=torch.uint8)
        best_scales, least_errors = torch.zeros_like(norms), torch.full_like(norms, torch.inf)
        for scale_factor in _SCALE_FACTORS:
            scales = (norms * scale_factor).bfloat16().float()
            codes, errors = _round_columns(columns / scales.clamp_min(_LEAST_NORM), factor, centroids, codebook)
            better = (errors := errors * scale_factor**2) < least_errors
            best_codes = torch.where(better, codes, best_codes)
            best_scales, least_errors = torch.where(better, scales, best_scales), errors.minimum(least_errors)
        data = pack(best_codes[order.argsort()].T, 4)
        return Weight(data, rotated.shape[1], best_scales.bfloat16(), codebook, self.basis)


def _round_columns(columns: Tensor, factor: Tensor, centroids: Tensor, codebook: Codebook) -> tuple[Tensor, Tensor]:
    """Codes [K, N] for the weights `columns` [K, N], which are overwritten, and each row's output error.

    With H = U U^T and U upper triangular, the error is the sum over j of (sum over i <= j of U_ij e_i)^2. Column j
    takes the code that makes term j smallest, given the errors e before it.
    """
    boundaries = codebook.boundaries.to(columns.device)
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
