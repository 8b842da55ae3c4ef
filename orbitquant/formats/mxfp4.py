"""Reads a source's MXFP4 experts, as Transformers stores them: the codes and the scales of a whole stack in two tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.formats.tensor_files import TensorFiles
from orbitquant.method.mxfp4 import LARGEST_EXPONENT, expand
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

    def expanded(self, files: TensorFiles, device: torch.device | str) -> Tensor:
        """The matrix in bfloat16. Only its codes and scales are sent to the device, which does the rest."""
        stored = self.read(files).to(device)
        assert stored.scales is not None
        return expand(stored.data, stored.scales)


def check_stored_as_configured(files: TensorFiles, stack: str, *, in_mxfp4: bool) -> None:
    """Refuses a stack that is in MXFP4 against its config's word, or the reverse. Fine-tunes often keep a stale key."""
    folder = files.paths[0].parent
    if in_mxfp4 and stack in files:
        raise InputError(
            f"{folder} holds {stack} unquantized, but its config says MXFP4. "
            "Remove quantization_config from config.json."
        )
    if not in_mxfp4 and f"{stack}_blocks" in files:
        raise InputError(
            f"{folder} holds {stack} in MXFP4, but its config does not say so. "
            "Restore the quantization_config of its config.json."
        )
