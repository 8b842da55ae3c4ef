"""The interface to any stored model, and its implementation for an unquantized one."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from orbitquant.formats.mxfp4 import Mxfp4Part
from orbitquant.formats.tensor_files import TensorFiles
from orbitquant.method.codebook import Codebook
from orbitquant.method.weights import Weight

_CHUNK_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Linear:
    """A module `name` with the weight [outputs, inputs]."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    transposed: bool = False  # The source stores [inputs, outputs].
    mxfp4: Mxfp4Part | None = None  # Where the source has it in MXFP4. Quantizing then keeps it as it is.


def coarse_copy_of(head: Linear) -> Linear:
    """The module under which a checkpoint may hold the 4-bit copy of its head."""
    return Linear(f"{head.name}.coarse", head.outputs, head.inputs)


@dataclass(frozen=True, eq=False)
class Stack:
    """Modules that run as one matrix."""

    linears: tuple[Linear, ...]
    row_order: Tensor | None = None  # Indices into the modules' concatenated rows. None keeps them as they are.

    @property
    def name(self) -> str:
        return self.linears[0].name

    def row_indices(self) -> Tensor:
        """The index of each of the stack's rows among the modules' concatenated rows."""
        if self.row_order is None:
            return torch.arange(sum(linear.outputs for linear in self.linears))
        return self.row_order


@dataclass(frozen=True)
class ActivationFormat:
    """How the inputs of codebook layers are quantized. INT8 layers always take `absmax`."""

    quantizer: str = "absmax"  # Or "codebook", or "none".
    bits: int = 8
    eps: float = 1e-10


ACTIVATIONS = {
    "w4a8": ActivationFormat(),
    "w4a4": ActivationFormat("codebook", 4),
    "w8": ActivationFormat(),
    "none": ActivationFormat("none"),
}


class Checkpoint:
    """Weights as their publisher stored them. Quantized formats override what differs."""

    recipe = "none"
    activations = ACTIVATIONS["none"]
    codebook_version = 2
    runs_in_place = False  # Whether the CPU may keep the result of `tiles` as its weights, instead of copying it.

    def __init__(self, files: TensorFiles) -> None:
        self.files = files
        self._codebooks: dict[tuple[int, int], Codebook] = {}

    def is_quantized(self, linear: Linear) -> bool:
        return False

    def require(self, linear: Linear) -> list[str]:
        """Checks the types and shapes of the tensors that hold a module's weight, and returns their names."""
        if linear.mxfp4:
            return linear.mxfp4.require(self.files, linear.outputs, linear.inputs)
        shape = (linear.inputs, linear.outputs) if linear.transposed else (linear.outputs, linear.inputs)
        return [self.files.require(f"{linear.name}.weight", shape)]

    def weight(self, linear: Linear) -> Weight:
        """Reads a module's weight as [outputs, inputs]."""
        if linear.mxfp4:
            return Weight.dense(linear.mxfp4.expanded(self.files, "cpu"))
        matrix = self.files[f"{linear.name}.weight"]
        return Weight.dense(matrix.T if linear.transposed else matrix)

    def row_chunks(self, linear: Linear) -> Iterator[Tensor]:
        """Reads an unquantized matrix from top to bottom, in as many pieces as this format needs to spare memory."""
        yield self.weight(linear).data

    def outline(self, linear: Linear) -> Weight:
        """Reads a module's weight, but leaves its codes out if `tiles` supplies them."""
        return self.weight(linear)

    def tiles(self, stack: Stack) -> Tensor | None:
        """A stack's codes in the CPU's layout, int32 [tiles, words], if the checkpoint stores exactly that."""
        return None

    def tensor(self, name: str) -> Tensor:
        """Reads a tensor that is never quantized, such as a norm's or a bias."""
        return self.files[name]

    def codebook(self, width: int, bits: int) -> Codebook:
        """The codebook for this input width and bit count.

        It is the same object each time, because weights are only stacked into one matrix if they share that object.
        """
        if (width, bits) not in self._codebooks:
            self._codebooks[width, bits] = self._find_codebook(width, bits)
        return self._codebooks[width, bits]

    def _find_codebook(self, width: int, bits: int) -> Codebook:
        return Codebook.solve(width, bits, self.codebook_version)


class FloatCheckpoint(Checkpoint):
    """A checkpoint whose matrices are just the tensors of its files, so that they can be read in pieces."""

    def row_chunks(self, linear: Linear) -> Iterator[Tensor]:
        if linear.transposed or linear.mxfp4:
            yield from super().row_chunks(linear)
            return
        chunk_rows = _CHUNK_ELEMENTS // linear.inputs
        for begin in range(0, linear.outputs, chunk_rows):
            yield self.files.rows(f"{linear.name}.weight", slice(begin, begin + chunk_rows))
