"""Rounds each module's matrix with the least squared error, in the format that a recipe gives it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.formats.checkpoint import ACTIVATIONS, Checkpoint, Linear
from orbitquant.kernels.backend import Backend
from orbitquant.method.codebook import Codebook
from orbitquant.method.rotation import Rotation
from orbitquant.method.rounding import round_to_codebook, round_to_int8
from orbitquant.method.trellis import TRELLISES, Trellis
from orbitquant.method.weights import Basis, Weight
from orbitquant.runtime.families.architecture import Architecture, DraftHeadSpec
from orbitquant.runtime.quantize.error_feedback import round_to_trellis
from orbitquant.runtime.quantize.widths import OUTLIER_BITS


class NearestRounding(Checkpoint):
    """A checkpoint that rounds its source's weights as they are read."""

    def __init__(self, source: Checkpoint, architecture: Architecture, recipe: str, backend: Backend) -> None:
        """`backend` searches for trellis codes, and all other work is done on its device."""
        super().__init__(source.files)
        self.source = source
        self.recipe = recipe
        self.activations = ACTIVATIONS[recipe]
        self.backend = backend
        self.device = backend.device
        self._tables = architecture.tables
        self._bases: dict[int, Basis] = {}
        # In bits. A matrix that is not listed gets 4.
        self.widths: dict[Linear, int] = dict.fromkeys(architecture.index_linears, OUTLIER_BITS)

    def basis(self, width: int, channel_scales: Tensor | None = None) -> Basis:
        """A basis with these channel scales, and with the one rotation that all matrices of this width share."""
        if width not in self._bases:
            self._bases[width] = Basis(Rotation.draw(width))
        if channel_scales is None:
            return self._bases[width]
        return Basis(self._bases[width].rotation, channel_scales)

    def _find_codebook(self, width: int, bits: int) -> Codebook:
        codebook = super()._find_codebook(width, bits)
        if self.recipe == "w4a4":  # That recipe is the paper's, with its exact centroids.
            return codebook
        return codebook.on_small_levels(width)

    def matrix(self, linear: Linear) -> Tensor:
        """A module's unquantized matrix, on the device. One that holds NaN or infinity is refused."""
        return self._checked(linear, self.source.weight(linear).data)

    def _checked(self, linear: Linear, matrix: Tensor) -> Tensor:
        matrix = matrix.to(self.device)
        if not torch.stack(torch.aminmax(matrix)).isfinite().all():
            raise InputError(f"{linear.name}.weight holds NaN or infinity. Download or save the model again.")
        return matrix

    def _table(self, linear: Linear, basis: Basis) -> Weight:
        """Rounds a matrix with a row for each token. It is read in pieces, since it can be half of the model."""
        if self.recipe == "w4a4":
            return Weight.dense(self.matrix(linear))
        levels = torch.empty(linear.outputs, linear.inputs, dtype=torch.int8, device=self.device)
        scales = torch.empty(linear.outputs, device=self.device)
        rows = slice(0, 0)
        for chunk in self.source.row_chunks(linear):
            rows = slice(rows.stop, rows.stop + len(chunk))
            rounded = round_to_int8(self._checked(linear, chunk), basis)
            assert rounded.scales is not None
            levels[rows] = rounded.data
            scales[rows] = rounded.scales
        return Weight(levels, linear.inputs, scales, basis=basis)

    def weight(self, linear: Linear, basis: Basis | None = None) -> Weight:
        """Rounds a module's matrix, by default without channel scales. One in MXFP4 is kept as it is."""
        if linear.mxfp4:
            return linear.mxfp4.read(self.files).to(self.device)
        basis = basis or self.basis(linear.inputs)
        if linear in self._tables:
            return self._table(linear, basis)
        matrix = self.matrix(linear)
        if self.recipe == "w8":
            return round_to_int8(matrix, basis, grouped=True)
        if self.widths.get(linear) == OUTLIER_BITS:
            return round_to_int8(matrix, basis)
        codebook = self.codebook_of(linear)
        if isinstance(codebook, Trellis):
            return round_to_trellis(matrix, basis, codebook, self.backend)
        return round_to_codebook(matrix, basis, codebook)

    def draft_head_weights(self, head: DraftHeadSpec) -> Iterator[tuple[Linear, Weight]]:
        """Rounds a draft head's matrices. Their errors cost only speed, so they are not calibrated.

        The small matrices outside its layers keep 8 bits, since everything passes through them.
        """
        for projection in head.outer_projections:
            self.widths |= dict.fromkeys(projection.linears, OUTLIER_BITS)
        for linear in head.linears():
            yield linear, self.weight(linear)

    def codebook_of(self, linear: Linear) -> Codebook | Trellis:
        """The code of a matrix of up to 5 bits."""
        bits = self.widths.get(linear, 4)
        if self.recipe == "w4a8" and bits in TRELLISES:
            return TRELLISES[bits]
        return self.codebook(linear.inputs, bits)
