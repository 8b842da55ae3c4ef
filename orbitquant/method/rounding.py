"""Quantizes a float matrix W [N, K] by rounding each weight on its own. Given its inputs, error feedback does better."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitquant.method.codebook import Codebook
from orbitquant.method.packing import pack
from orbitquant.method.weights import GROUP_COLUMNS, Basis, Weight, spread_scales, stack

_LEAST_NORM = 1e-10
_LEAST_SCALE = 2.0**-120
_CHUNK_ELEMENTS = 1 << 18
_EVEN_STEP = 0.3352  # In standard deviations: the best spacing of 16 even levels for a Gaussian.
COARSE_CODEBOOK = Codebook.of(np.arange(-7.5, 8, dtype=np.float64))


def in_chunks(matrix: Tensor, quantize: Callable[[Tensor], Weight]) -> Weight:
    """Quantizes a matrix a few rows at a time, which stay in the cache and need no float32 copy of the whole."""
    elements = _CHUNK_ELEMENTS if matrix.is_cpu else 256 * _CHUNK_ELEMENTS
    chunk_rows = max(1, elements // matrix.shape[1])
    return stack([quantize(rows.float()) for rows in matrix.split(chunk_rows)])


def round_to_codebook(matrix: Tensor, basis: Basis, codebook: Codebook) -> Weight:
    """Rounds as the paper does: each rotated weight, divided by its row's norm, takes the nearest centroid."""

    def quantize(rows: Tensor) -> Weight:
        scaled = rows if basis.channel_scales is None else rows * basis.channel_scales.to(rows.device)
        norms = scaled.norm(dim=1, keepdim=True)
        codes = _encode(basis.rotation(scaled) / norms.clamp_min(_LEAST_NORM), codebook)
        return Weight.coded(codes, norms[:, 0].bfloat16(), codebook, basis)

    return in_chunks(matrix, quantize)


def _encode(values: Tensor, codebook: Codebook) -> Tensor:
    """`Codebook.encode` for finite values. On a CPU, counting a few boundaries is several times quicker than a search."""
    if not values.is_cpu or codebook.bits > 5:
        return codebook.encode(values)
    array = values.contiguous().numpy()
    codes = np.zeros(array.shape, np.uint8)
    for boundary in codebook.boundaries.numpy():
        codes += array > boundary
    return torch.from_numpy(codes)


def round_to_int8(matrix: Tensor, basis: Basis, *, grouped: bool = False) -> Weight:
    """Quantizes to symmetric INT8, with a float32 scale per row or, if `grouped`, a bfloat16 one per 32 columns."""

    def quantize(rows: Tensor) -> Weight:
        width = rows.shape[1]
        rotated = basis.weights(rows)
        if grouped:
            groups = pad(rotated, (0, -width % GROUP_COLUMNS)).unflatten(1, (-1, GROUP_COLUMNS))
            scales = (groups.abs().amax(dim=2) / 127).clamp_min(_LEAST_SCALE).bfloat16()
        else:
            scales = (rotated.abs().amax(dim=1) / 127).clamp_min(_LEAST_SCALE)
        levels = (rotated / spread_scales(scales, width)).round_().clamp_(-127, 127).to(torch.int8)
        return Weight(levels, width, scales, basis=basis, grouped=grouped)

    return in_chunks(matrix, quantize)


def channel_scales(energies: Tensor, power: float = 0.25) -> Tensor:
    """The channel scales c [K], from each input channel's sum of squares. They are exact in bfloat16.

    Channels with large inputs get large scales, so their weights are rounded more finely. The default
    power is the best one without error feedback.
    """
    relative = energies / energies.mean().clamp_min(_LEAST_SCALE)
    return (relative.clamp_min(1e-4) ** power).bfloat16().float().cpu()


def can_coarsen(weight: Weight) -> bool:
    """Whether a head gets a 4-bit copy. Its rows must be rotated INT8, which even levels suit."""
    return weight.is_int8 and weight.basis is not None


def coarsen(weight: Weight) -> tuple[Weight, Tensor]:
    """Returns a 4-bit copy of INT8 rows with their mean subtracted, and that mean [K].

    The copy uses evenly spaced levels, which are quick to round to.
    Rows of an embedding share a large common part, which changes no ranking but would use up the codes' range.
    """
    assert weight.scales is not None
    device = weight.data.device
    chunk_rows = max(1, _CHUNK_ELEMENTS // weight.columns)
    chunks = [slice(begin, begin + chunk_rows) for begin in range(0, weight.rows, chunk_rows)]
    # The results are preallocated. Allocated between temporaries, they would pin many times their size of heap.
    scales = torch.empty(weight.rows, device=device)
    data = torch.empty(weight.rows, (weight.columns + 1) // 2, dtype=torch.uint8, device=device)
    # Sums are taken in float64, where their order, which depends on the CPU, does not show in the result.
    total = torch.zeros(weight.columns, dtype=torch.float64, device=device)
    for chunk in chunks:
        total.addmv_(weight.data[chunk].double().T, weight.scales[chunk].double())
    mean_row = (total / weight.rows).float()
    for chunk in chunks:
        rows = weight.select(chunk).dequantize().sub_(mean_row)
        norms = rows.norm(dim=1, dtype=torch.float64)
        scales[chunk] = (norms * (_EVEN_STEP / weight.columns**0.5)).clamp_min(_LEAST_SCALE)
        codes = rows.div_(scales[chunk, None]).add_(8).clamp_(0, 15).to(torch.uint8)
        data[chunk] = pack(codes, 4)
    return Weight(data, weight.columns, scales, COARSE_CODEBOOK, weight.basis), mean_row
