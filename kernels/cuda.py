"""The CUDA back end."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from orbitquant.errors import FallbackWarning, one_line
from orbitquant.formats.layouts import CUDA_LAYOUT
from orbitquant.kernels.attention import PromptAttention
from orbitquant.kernels.backend import NativeBackend
from orbitquant.kernels.experts import ExpertMatmul
from orbitquant.kernels.extensions import Unavailable, load_extension
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.kernels.matmul import Matmul
from orbitquant.kernels.matrix import Format
from orbitquant.kernels.op import Op
from orbitquant.method.weights import GROUP_COLUMNS

if TYPE_CHECKING:
    from orbitquant import _cuda


@dataclass(frozen=True)
class Tuning:
    """Performance settings whose best values only a real GPU can show. None but the last changes a result.

    The defaults are estimates for an H100; `make gpu-check` times them against VARIANTS.
    """

    overlap_launches: bool = True  # Programmatic dependent launch, where the GPU has it.
    # Lets the next kernel start while the previous one still runs. Two blocks of a GEMV can then land on one
    # multiprocessor, which halves their speed.
    release_before_wait: bool = False
    fuse_append: bool = True  # The attention kernel also does the work of the KvAppend before it.
    # Up to this width, an RmsQuant is fused into the post-norm before it or into a one-row GEMV.
    fuse_quant_width: int = 8192
    prefetch_percent: int = 25  # The share of the L2 cache that a GEMV fills with weights ahead of their use.
    blocks_per_multiprocessor: int = 1  # For a GEMV. With two, the next kernel has no room to start early.
    selected_head: bool = True  # What `full_head=None` means. See Backend.prefers_selected_head.
    # A prompt goes through PyTorch's attention even over an INT8 cache. It is only there to be timed against.
    torch_prompt_attention: bool = False


VARIANTS = {
    "default": Tuning(),
    "no overlap": Tuning(overlap_launches=False),
    "release before the wait": Tuning(release_before_wait=True),
    "separate append": Tuning(fuse_append=False),
    "separate quantization": Tuning(fuse_quant_width=0),
    "fuse narrow rows only": Tuning(fuse_quant_width=4096),
    "no prefetch": Tuning(prefetch_percent=0),
    "short prefetch": Tuning(prefetch_percent=10),
    "long prefetch": Tuning(prefetch_percent=50),
    "two blocks": Tuning(blocks_per_multiprocessor=2),
    "full head": Tuning(selected_head=False),
}


class Fallback(Enum):
    """A slower way that the back end takes after a failure: what happens instead, and what that costs."""

    NO_OVERLAP = "launches do not overlap", "Decoding is slower"
    NO_GRAPHS = "steps run without a CUDA graph", "Decoding is slower"
    NO_GEMM = "many-row products run as BF16 torch ops", "Prefill is slower, and a reused prompt may give other tokens"
    NO_GROUPED_GEMM = "a prompt's experts run on the decode kernel", "Prefill is slower"

    def __init__(self, effect: str, cost: str) -> None:
        self.effect = effect
        self.cost = cost


class CudaBackend(NativeBackend):
    """Runs ops with the CUDA kernels. Raises Unavailable if the extension is missing or cannot run on this GPU.

    It does not check the kernels' results; use self_test.checked_backend for that.
    """

    name = "cuda"
    layout = CUDA_LAYOUT
    causes: Mapping[Fallback, str] = MappingProxyType({})  # Each fallback that is in force, and why.

    def __init__(self, device: torch.device, tuning: Tuning = VARIANTS["default"]) -> None:
        self.device = device
        self.tuning = tuning
        self._native = load_extension("_cuda")
        try:
            with self.selected():
                self._native.require_usable_device()
        except RuntimeError as error:
            raise Unavailable(str(error)) from None

    @property
    def fallbacks(self) -> tuple[str, ...]:
        return tuple(f"{each.effect}: {self.causes[each]}" for each in Fallback if each in self.causes)

    @property
    def prefers_selected_head(self) -> bool:
        return self.tuning.selected_head

    def selected(self) -> AbstractContextManager[object]:
        """A context that makes this GPU the current device, which is where our kernels and Triton's launch."""
        return torch.cuda.device(self.device)

    def has_kernel(self, op: Op) -> bool:
        if isinstance(op, Matmul) and op.x.rows > MAX_DECODE_ROWS:
            return op.weight.format is Format.BF16 and op.batch_invariant
        if isinstance(op, ExpertMatmul):
            # Up to 8 slots for each expert, the decode kernel reads a weight about once, and pads far fewer rows.
            is_small = len(op.routing.slots) <= MAX_DECODE_ROWS * op.routing.experts
            return is_small or not self._has_grouped_gemm or op.weight.format is Format.BF16
        if isinstance(op, PromptAttention) and op.chosen is None:
            return op.cache.is_int8 and not self.tuning.torch_prompt_attention
        return super().has_kernel(op)

    def plan(self, ops: Sequence[Op]) -> "_cuda.Program":
        """Turns the ops into launches, and fuses neighbours as the tuning allows."""
        with self.selected():
            program: _cuda.Program = self._native.Program(ops, self.tuning)
        return program

    def record_native(self, ops: Sequence[Op]) -> tuple[Callable[[], object], int]:
        program = self.plan(ops)
        scratch = torch.zeros(program.scratch_bytes, dtype=torch.uint8, device=self.device)
        return partial(self.launch, program, scratch), program.launches

    def launch(self, program: "_cuda.Program", scratch: Tensor, trace: Tensor | None = None) -> None:
        """Queues a program on the current stream. `trace` takes each block's record; see trace.py."""
        with self.selected():
            stream = torch.cuda.current_stream().cuda_stream  # Never cached, since graph capture changes it.
            program.run(scratch.data_ptr(), stream, 0 if trace is None else trace.data_ptr())

    def outside_kernels(self, op: Op) -> Callable[[], object]:
        if isinstance(op, PromptAttention):
            return op.attend_by_sdpa
        if isinstance(op, ExpertMatmul):
            return partial(self._multiply_many_slots, op)
        if isinstance(op, Matmul) and op.weight.format is not Format.BF16:
            return partial(self._multiply_many_rows, op)
        return op.reference

    def team_size(self, op: Matmul | ExpertMatmul) -> int:
        """The number of warps among which the op's decode kernel divides a tile, if its weights have group scales."""
        if isinstance(op, ExpertMatmul):
            return 1
        size: int = self._native.gemv_team_size(op.weight.tiles, op.x.values.shape[1] // GROUP_COLUMNS)
        return size

    def launch_gemm(self, op: Matmul | ExpertMatmul) -> None:
        """Queues the op's Triton kernel on the current stream, and compiles it on first use."""
        from orbitquant.kernels.triton_gemm import launch  # Triton may be missing, and takes a while to import.

        launch(op, self.team_size(op))

    def fall_back(self, fallback: Fallback, cause: str) -> None:
        """Takes the slower way from now on, with a warning."""
        self.causes = {**self.causes, fallback: cause}
        if fallback is Fallback.NO_OVERLAP:
            self.tuning = replace(self.tuning, overlap_launches=False)
        elif fallback is Fallback.NO_GRAPHS:
            self.captures_graphs = False
        warnings.warn(f"{fallback.effect}: {cause}. {fallback.cost}.", FallbackWarning, stacklevel=2)

    @property
    def _has_grouped_gemm(self) -> bool:
        return Fallback.NO_GEMM not in self.causes and Fallback.NO_GROUPED_GEMM not in self.causes

    def _multiply_many_rows(self, op: Matmul) -> None:
        if Fallback.NO_GEMM not in self.causes:
            failure = self._try_gemm(op)
            if failure is None:
                return
            self.fall_back(Fallback.NO_GEMM, failure)
        op.reference()

    def _multiply_many_slots(self, op: ExpertMatmul) -> None:
        if self._has_grouped_gemm:
            failure = self._try_gemm(op)
            if failure is None:
                return
            self.fall_back(Fallback.NO_GROUPED_GEMM, failure)
        multiply, _ = self.record_native([op])
        multiply()

    def _try_gemm(self, op: Matmul | ExpertMatmul) -> str | None:
        """Launches the op in Triton, or returns why that failed. A lack of memory may pass, so it is raised instead."""
        try:
            with self.selected():
                self.launch_gemm(op)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Compilers fail in many ways, but before anything is written.
            if "out of memory" in str(error):  # Triton reports the driver's error as a RuntimeError.
                raise torch.OutOfMemoryError(one_line(error)) from error
            return f"Triton failed ({one_line(error)})"
        return None
