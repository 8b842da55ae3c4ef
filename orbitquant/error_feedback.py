"""Rounding with error feedback (GPTQ): given a layer's inputs, later columns make up for earlier ones' errors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitquant.codebook import Codebook
from orbitquant.rotation import butterflies
from orbitquant.weights import Basis, Weight

_DAMPING = 0.01
# Errors are passed on by matrix products between blocks of the first size, then of the second, and then one by one.
_BLOCK_COLUMNS = (128, 8)
_GRID_CELLS = 4096
_LEAST_NORM = 1e-30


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
    matrix: Tensor, inputs: Sequence[Tensor], energies: Tensor, basis: Basis, codebook: Codebook, feedback: Feedback
) -> Weight:
    """Quantizes W [N, K], given its inputs [tokens, K] and the diagonal [K] that their Hessian is pulled toward.

    Each row keeps the scale with the least output error on those inputs.
    """
    rotated = basis.weights(matrix)
    groups = [(begin, *_factored(hessian)) for begin, hessian in _hessians(inputs, energies, basis, feedback)]
    columns, norms = rotated.T.contiguous(), rotated.norm(dim=1)
    del rotated
    best_codes = torch.zeros_like(columns, dtype=torch.uint8)
    best_scales, least_errors = torch.zeros_like(norms), torch.full_like(norms, torch.inf)
    for scale_factor in feedback.scale_factors:
        scales = (norms * scale_factor).bfloat16().float()
        codes, errors = torch.empty_like(best_codes), torch.zeros_like(norms)
        for begin, order, factor in groups:
            own = columns.index_select(0, begin + order).div_(scales.clamp_min(_LEAST_NORM))
            codes[begin + order], own_errors = _round_columns(own, factor, codebook)
            errors += own_errors * scale_factor**2
        better = errors < least_errors
        best_codes = codes if better.all() else torch.where(better, codes, best_codes)
        best_scales, least_errors = torch.where(better, scales, best_scales), errors.minimum(least_errors)
    return Weight.coded(best_codes.T.contiguous(), best_scales.bfloat16(), codebook, basis)


def _hessians(
    inputs: Sequence[Tensor], energies: Tensor, basis: Basis, feedback: Feedback
) -> Iterator[tuple[int, Tensor]]:
    """Each group's first column and the pulled Hessian of its rotated inputs, with a mean diagonal near 1."""
    rotation, device = basis.rotation, energies.device
    if basis.channel_scales is not None:
        energies = energies / basis.channel_scales.to(device).square()
    mean = float(energies.mean().clamp_min(_LEAST_NORM))
    # Within a block of the rotation, a diagonal matrix turns into one whose entry (i, j) depends only on i xor j: it
    # is the diagonal's own transform there. Between blocks, i xor j is too large, and finds the padding.
    spectrum = butterflies(energies[rotation.permutation.to(device)][None] / mean, rotation.block)
    spectrum = pad(spectrum.view(-1, rotation.block) * (feedback.pull / rotation.block), (0, 1))
    rotated = [basis.inputs(x) for x in inputs if len(x)]
    for group in torch.arange(len(energies), device=device).chunk(-(-len(energies) // feedback.group_columns)):
        begin = int(group[0])
        hessian = spectrum[group // rotation.block].gather(1, (group[:, None] ^ group).clamp_max_(rotation.block))
        for x in rotated:
            own = x[:, begin : begin + len(group)]
            hessian.addmm_(own.T, own, alpha=(1 - feedback.pull) / mean)
        yield begin, hessian


def _factored(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the columns by falling input energy, and in that order the lower triangular L with L^T L = damped H."""
    # Cholesky gives each column in terms of those before it, and rounding needs those after: so factor in reverse.
    rising = hessian.diagonal().argsort(stable=True)
    hessian = hessian.index_select(0, rising).index_select(1, rising)
    hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean().clamp_min(1))
    return rising.flip(0), torch.linalg.cholesky(hessian).T.flip(0, 1)


def _round_columns(columns: Tensor, factor: Tensor, codebook: Codebook) -> tuple[Tensor, Tensor]:
    """Rounds the weights `columns` [K, N], overwriting them. Returns the codes [K, N] and each row's output error.

    With H = L^T L and L lower triangular, the error is the sum over j of (sum over i <= j of L_ji e_i)^2. Column j
    takes the code that makes term j smallest, given the errors e before it.
    """
    # Searching the boundaries would take most of the time. Instead, a value's cell on a fine grid gives its code, and
    # all values are measured in cells from the lowest centroid.
    lowest, highest = codebook.centroids[[0, -1]].tolist()
    cell = (highest - lowest) / _GRID_CELLS
    code_of = codebook.encode(lowest + cell * (torch.arange(_GRID_CELLS + 1, device=columns.device) + 0.5))
    rounded = (codebook.decode(code_of) - lowest) / cell
    pivots, errors = factor.diagonal(), columns.sub_(lowest).div_(cell)
    feedback = (factor / pivots[:, None]).fill_diagonal_(0)
    targets, cells = errors.clone(), torch.empty_like(errors, dtype=torch.int32)

    def round_range(span: slice, sizes: Sequence[int]) -> None:
        if not sizes:
            past = errors[span].T
            for target, error, own, weights in zip(targets[span], errors[span], cells[span], feedback[span, span], strict=True):
                error.sub_(rounded.index_select(0, own.copy_(target.addmv_(past, weights).clamp(0, _GRID_CELLS))))
            return
        for begin in range(span.start, span.stop, sizes[0]):
            block, done = slice(begin, min(begin + sizes[0], span.stop)), slice(span.start, begin)
            targets[block].addmm_(feedback[block, done], errors[done])
            round_range(block, sizes[1:])

    round_range(slice(0, len(columns)), _BLOCK_COLUMNS)
    misses = targets.sub_(rounded.index_select(0, cells.view(-1)).view_as(cells))
    return code_of.index_select(0, cells.view(-1)).view_as(cells), (pivots * cell).square() @ misses.square_()
