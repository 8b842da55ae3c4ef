"""The buffers that a list of ops passes its rows through."""

import torch
from torch import Tensor

from orbitquant.kernels.rms_quant import Activations


class Workspace:
    """Scratch buffers, each allocated on first request and then shared by every layer."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.rows, self.device = rows, device
        self._floats: dict[tuple[str, int], Tensor] = {}
        self._activations: dict[tuple[int, torch.dtype], Activations] = {}

    def floats(self, name: str, width: int) -> Tensor:
        if (name, width) not in self._floats:
            self._floats[name, width] = torch.empty(self.rows, width, device=self.device)
        return self._floats[name, width]

    def activations(self, width: int, dtype: torch.dtype) -> Activations:
        if (width, dtype) not in self._activations:
            self._activations[width, dtype] = Activations.empty(self.rows, width, dtype, self.device)
        return self._activations[width, dtype]
