"""The output head, which computes either all logits or only those of the likeliest tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from orbitquant.formats.checkpoint import Linear, Stack, coarse_copy_of
from orbitquant.formats.layouts import TILE_ROWS
from orbitquant.kernels.candidates import CANDIDATE_TILES, Candidates
from orbitquant.kernels.matmul import Matmul
from orbitquant.kernels.matrix import Matrix
from orbitquant.kernels.op import Op, round_up
from orbitquant.kernels.scoring import Scoring
from orbitquant.method.rounding import can_coarsen, coarsen
from orbitquant.method.weights import Weight
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.layer_specs import ProjectionSpec
from orbitquant.runtime.network.projection import InputQuantizer, LoadedNorm, Loader, joined_bias, padded_bias, scaled
from orbitquant.runtime.network.workspace import Workspace


@dataclass(frozen=True)
class _CoarseRows:
    """The 4-bit copy of a head's rows, from which their mean was subtracted."""

    matrix: Matrix
    mean_row: Tensor  # float32 [width]


def _has_coarse_rows(weight: Weight, loader: Loader) -> bool:
    return can_coarsen(weight) and loader.activations.quantizer != "none"


def _load_coarse_rows(head: Linear, weight: Weight, loader: Loader) -> _CoarseRows:
    """Loads the head's 4-bit copy, or makes it if the checkpoint does not hold it."""
    checkpoint = loader.checkpoint
    copy = coarse_copy_of(head)
    if checkpoint.is_quantized(copy):
        matrix = loader.matrix(Stack((copy,)), [checkpoint.outline(copy)])
        return _CoarseRows(matrix, loader.vector(f"{copy.name}.mean_row"))
    if weight.is_outline:
        weight = checkpoint.weight(head)
    coarse, mean_row = coarsen(weight.to(loader.backend.device))
    return _CoarseRows(loader.backend.matrix(coarse), mean_row)


class Head:
    """Turns hidden states into logits.

    With `selective`, an INT8 head gets a 4-bit copy, `coarse`, that finds the few rows worth reading.
    """

    def __init__(self, architecture: Architecture, weight: Weight, loader: Loader, *, selective: bool) -> None:
        """`weight` is the checkpoint's outline of the head."""
        spec = architecture.head
        self.norm = LoadedNorm(spec.norm, loader) if spec.norm else None
        self._quantizer = InputQuantizer(weight, self.norm, loader)
        self.table = loader.matrix(Stack(spec.linears), [weight])  # Without the logits' factor, as a tied embedding is.
        self.matrix = scaled(self.table, spec.scale)
        self._bias = padded_bias(joined_bias(spec, loader))
        self._softcap = architecture.softcap
        self._batch_invariant = loader.batch_invariant
        self.coarse = None
        if selective and _has_coarse_rows(weight, loader):
            coarse = _load_coarse_rows(spec.linears[0], weight, loader)
            self.coarse = _CoarseRows(scaled(coarse.matrix, spec.scale), coarse.mean_row * spec.scale)

    def ops(self, x: Tensor, logits: Tensor, work: Workspace, first_id: int = 0) -> Iterator[Op]:
        """Yields the ops from x [rows, width] to logits [rows, ids], whose column c is the token `first_id` + c.

        Of a wider x, only the first columns count.
        """
        yield from self._quantizer.ops(x[:, : self.matrix.columns], work)
        yield self._product(self.matrix, logits, first_id, work, softcap=self._softcap)

    def selective_ops(self, x: Tensor, scoring: Scoring, wanted_tiles: Tensor, work: Workspace) -> Iterator[Op]:
        """Yields the ops that mark each row's best tiles in `wanted_tiles`, uint8 [rows, tiles], with the 4-bit copy.

        Afterwards `scoring.logits` is exact in those tiles, and must not be read in the others.
        """
        assert self.coarse is not None
        logits = scoring.logits
        quantized_x = self._quantizer.output(work)
        yield from self._quantizer.ops(x[:, : self.matrix.columns], work)
        yield self._product(self.coarse.matrix, logits, scoring.first_id, work)
        yield Candidates(scoring, quantized_x, self.coarse.mean_row, wanted_tiles, CANDIDATE_TILES, self._softcap)
        yield self._product(self.matrix, logits, scoring.first_id, work, softcap=self._softcap, tiles=wanted_tiles)

    def _product(
        self,
        matrix: Matrix,
        logits: Tensor,
        first_id: int,
        work: Workspace,
        *,
        softcap: float = 0.0,
        tiles: Tensor | None = None,
    ) -> Matmul:
        """The product of the quantized input with the rows of `matrix` that `logits` has columns for."""
        end = first_id + logits.shape[1]
        bias = None if self._bias is None else self._bias[first_id : round_up(end, TILE_ROWS)]
        x = self._quantizer.output(work)
        weight = matrix.row_range(first_id, end)
        return Matmul(x, weight, logits, bias, softcap, wanted_tiles=tiles, batch_invariant=self._batch_invariant)


class DraftLogits:
    """Turns a draft head's normalized states into logits, with only the 4-bit copy of a head that has one.

    That copy's logits lack a term which is the same for all tokens, and so matters only to a repetition penalty.
    """

    def __init__(self, spec: ProjectionSpec, loader: Loader, loaded: Head | None = None) -> None:
        """`loaded` is the same head, if the model has it already. Its matrices are then shared."""
        [linear] = spec.linears
        weight = loader.checkpoint.outline(linear)
        self._quantizer = InputQuantizer(weight, None, loader)
        if loaded and loaded.coarse:
            self.matrix = loaded.coarse.matrix
        elif _has_coarse_rows(weight, loader):
            self.matrix = scaled(_load_coarse_rows(linear, weight, loader).matrix, spec.scale)
        elif loaded:
            self.matrix = loaded.matrix
        else:
            self.matrix = scaled(loader.matrix(Stack((linear,)), [weight]), spec.scale)

    def ops(self, x: Tensor, logits: Tensor, work: Workspace, first_id: int = 0) -> Iterator[Op]:
        """Yields the ops from x [rows, width] to logits [rows, ids], whose column c is the token `first_id` + c."""
        yield from self._quantizer.ops(x, work)
        yield Matmul(self._quantizer.output(work), self.matrix.row_range(first_id, first_id + logits.shape[1]), logits)
