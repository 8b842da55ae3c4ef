"""The inner loop of error feedback. It runs while a model is quantized."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orbitquant.kernels.op import LEAST_PEAK, Op, check_tensor
from orbitquant.kernels.trellis_search import search_group, subsets_of
from orbitquant.method.codebook import Codebook
from orbitquant.method.trellis import Trellis
from orbitquant.method.weights import Basis, Weight

_BLOCK_COLUMNS = 64  # The reference passes errors on by a matrix product between blocks, and one by one within them.


class FeedbackRounding(Op):
    """Rounds `weights` [N, K] to a codebook, a column at a time, and passes each column's error on to later ones.

    It replaces them by their rounded values, and `result` gives their codes. `sequence` is the order of the columns,
    and `factors` holds a triangular factor of the Hessian for each group of them; see csrc/ops.h. A row's scale is
    its norm times whichever of the `choices` loses least. With a trellis, each group's sequence must be its
    `chain_order`, and the scale is also divided by the norm of a row of that trellis's deviation.
    """

    kernel = "feedback_rounding"

    def __init__(
        self,
        weights: Tensor,
        basis: Basis,
        codebook: Codebook | Trellis,
        sequence: Tensor,
        factors: Tensor,
        choices: Sequence[float],
    ) -> None:
        rows, width = weights.shape
        device = weights.device
        rotation = basis.rotation
        check_tensor("weights", weights, torch.float32, (rows, len(rotation.signs)), device)
        check_tensor("sequence", sequence, torch.int32, (width,), device)
        check_tensor("factors", factors, torch.float32, (width, factors.shape[1]), device)
        self.weights = weights
        self.sequence = sequence
        self.factors = factors
        self.codes = torch.empty(rows, width, dtype=torch.uint8, device=device)
        self.scales = torch.empty(rows, device=device)
        self._basis = basis
        self._codebook = codebook

        # The basis and the codebook, as the kernels read them.
        self.block = rotation.block
        self.places = rotation.permutation.to(device).argsort().int()
        signs = rotation.signs.to(device)[self.places] * rotation.block**-0.5
        channel_scales = 1 if basis.channel_scales is None else basis.channel_scales.to(device)
        self.multiplier = signs * channel_scales
        self.inverse = signs / channel_scales
        self.choices = torch.tensor(choices, device=device)
        self.boundaries = None
        self.subsets = None
        if isinstance(codebook, Trellis):
            self.centroids = torch.tensor(codebook.table, dtype=torch.float32, device=device)
            self.subsets = subsets_of(codebook).to(device)
            self.choices /= codebook.deviation * width**0.5
        else:
            self.centroids = codebook.centroids.to(device).contiguous()
            self.boundaries = codebook.boundaries.to(device).contiguous()
        self.centroid_count = len(self.centroids)
        self.choice_count = len(choices)

    def result(self) -> Weight:
        """The quantized weight, once the op has run."""
        return Weight.coded(self.codes, self.scales.bfloat16(), self._codebook, self._basis)

    def reference(self) -> None:
        columns = self._basis.weights(self.weights).T.contiguous()
        group_size = self.factors.shape[1]
        groups = self.sequence.long().split(group_size)
        norms = columns.norm(dim=0)
        least_loss = torch.full_like(norms, torch.inf)
        for choice in self.choices.tolist():
            scales = (norms * choice).bfloat16().float()
            loss = torch.zeros_like(norms)
            codes = torch.empty_like(columns, dtype=torch.uint8)
            for group, factor in zip(groups, self.factors.split(group_size), strict=True):
                scaled = columns[group].div_(scales.clamp_min(LEAST_PEAK))
                if isinstance(self._codebook, Trellis):
                    group_loss = search_group(scaled, group, factor, self._codebook, codes)
                else:
                    codes[group], group_loss = self._round_group(scaled, factor)
                loss += group_loss * scales.square()
            is_better = (loss < least_loss) | least_loss.isinf()
            least_loss = torch.where(is_better, loss, least_loss)
            torch.where(is_better[:, None], codes.T, self.codes, out=self.codes)
            torch.where(is_better, scales, self.scales, out=self.scales)
        self.weights.copy_(self._basis.original_weights(self._codebook.decode(self.codes).mul_(self.scales[:, None])))

    def _round_group(self, columns: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
        """Rounds `columns` [group size, N], overwriting them. Returns their codes and each row's loss."""
        assert self.boundaries is not None
        centroids = self.centroids.to(columns)
        boundaries = self.boundaries.to(columns)
        pivots = factor.diagonal()
        feedback = factor / pivots[:, None]
        targets = columns.clone()  # Each column, plus what the earlier ones pass on to it.
        errors = columns  # A column becomes its error once its centroids are subtracted.
        codes = torch.empty_like(columns, dtype=torch.int32)
        for begin in range(0, len(columns), _BLOCK_COLUMNS):
            end = min(begin + _BLOCK_COLUMNS, len(columns))
            targets[begin:end].addmm_(feedback[begin:end, :begin], errors[:begin])
            for step in range(begin, end):
                target = targets[step].addmv_(errors[begin:step].T, feedback[step, begin:step])
                torch.bucketize(target, boundaries, out_int32=True, out=codes[step])
                errors[step] -= centroids.index_select(0, codes[step])
        loss = pivots.square() @ targets.sub_(centroids[codes]).square_()
        return codes.to(torch.uint8), loss
