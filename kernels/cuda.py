"""The CUDA back end."""

from collections.abc import Callable, Sequence

import torch

from orbitquant.kernels.attention import PromptAttention
from orbitquant.kernels.backend import NativeBackend
from orbitquant.kernels.extensions import load_extension
from orbitquant.kernels.layouts import CUDA_LAYOUT
from orbitquant.kernels.matmul import Matmul
from orbitquant.kernels.op import MAX_DECODE_ROWS, Op


class CudaBackend(NativeBackend):
    """Raises extensions.Unavailable if the extension is missing or cannot run on this GPU."""

    name = "cuda"
    layout = CUDA_LAYOUT

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._native = load_extension("_cuda")

    def has_kernel(self, op: Op) -> bool:
        many_rows = isinstance(op, PromptAttention) or (isinstance(op, Matmul) and op.x.rows > MAX_DECODE_ROWS)
        return super().has_kernel(op) and not many_rows

    def record_native(self, ops: Sequence[Op]) -> tuple[Callable[[], object], int]:
        with torch.cuda.device(self.device):
            program = self._native.Program(ops)
        scratch = torch.zeros(program.scratch_bytes, dtype=torch.uint8, device=self.device)

        def run() -> None:
            with torch.cuda.device(self.device):
                program.run(scratch.data_ptr(), torch.cuda.current_stream().cuda_stream)  # Capture changes the stream.

        return run, program.launches
