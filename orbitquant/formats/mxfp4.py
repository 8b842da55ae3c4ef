"""Reads a source's MXFP4 experts, as Transformers stores them: the codes and the scales of a whole stack in two tensors."""

from dataclasses import dataclass

from orbitquant.errors import InputError
from orbitquant.formats.tensor_files import TensorFiles
from orbitquant.method.mxfp4 import LARGEST_EXPONENT
from orbitquant.method.weights import GROUP_COLUMNS, Weight


@dataclass(frozen=True)
class Mxfp4Part:
    """Where one matrix lies in a stack of experts. `parts` matrices of an expert take turns among its rows."""

    stack: str
    expert: int
    experts: int
    part: int = 0
    parts: int = 1

    def require(self, files: TensorFiles, outputs: int, inputs: int) -> list[str]:
        """Checks the types and shapes of the stack's two tensors, and returns their names."""
        groups = (self.experts, self.parts * outputs, inputs // GROUP_COLUMNS)
        return [
            files.require(f"{self.stack}_blocks", (*groups, GROUP_COLUMNS // 2), ("U8",)),
            files.require(f"{self.stack}_scales", groups, ("U8",)),
        ]

    def read(self, files: TensorFiles) -> Weight:
        """Reads the matrix with the very bits that are stored."""
        rows = slice(self.part, None, self.parts)
        exponents = files.item(f"{self.stack}_scales", self.expert)[rows].contiguous()
        if exponents.max() > LARGEST_EXPONENT:
            raise InputError(f"{self.stack}_scales holds NaN or infinity. Download or save the model again.")
        codes = files.item(f"{self.stack}_blocks", self.expert)[rows].flatten(1).contiguous()
        return Weight.mxfp4(codes, exponents)
