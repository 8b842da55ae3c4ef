"""The base class of ops, and the state and checks that they share. csrc/ops/ states each op's arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

LEAST_PEAK = 2.0**-120  # A largest magnitude is raised to this before it becomes a scale, so 127 / peak is finite.


class Op(ABC):
    """One launch over buffers that outlive it. Native kernels read its attributes by name."""

    kernel: ClassVar[str | None] = None  # The native kernel's name, or None if the op always runs as torch.

    @abstractmethod
    def reference(self) -> None:
        """Does the op's work in plain PyTorch. A decode op never waits for the device, so it can be captured."""


@dataclass(frozen=True)
class TorchCall(Op):
    """An op that calls arbitrary PyTorch code."""

    function: Callable[[], object]

    def reference(self) -> None:
        self.function()


class Record:
    """A C struct of 4-byte fields. An array of them is an int32 tensor [count, words]."""

    def __init__(self, **fields: str) -> None:
        """Takes each field's NumPy type, in the struct's order."""
        self.dtype = np.dtype(list(fields.items()))
        self.words = self.dtype.itemsize // 4

    def zeros(self, count: int) -> np.ndarray:
        """A structured array of `count` records."""
        return np.zeros(count, self.dtype)

    def tensor(self, records: np.ndarray) -> Tensor:
        """Views a structured array as int32 words [count, words]."""
        return torch.from_numpy(records.view(np.int32).reshape(-1, self.words))

    def records(self, words: Tensor | np.ndarray) -> np.ndarray:
        """Views int32 words [count, words] on the CPU as a structured array."""
        return np.asarray(words).view(self.dtype)[:, 0]

    def field(self, tensor: Tensor, name: str) -> Tensor:
        """A view of one field of every record: [count], or [count, length] for an array."""
        assert self.dtype.fields is not None
        dtype, offset, *_ = self.dtype.fields[name]
        words = tensor[:, offset // 4 : (offset + dtype.itemsize) // 4]
        if dtype.base.kind == "f":
            words = words.view(torch.float32)
        return words if dtype.shape else words[:, 0]


# One token on its way through the layers. An inactive row's other fields may be out of range.
ROW = Record(
    token="i4",
    position="i4",
    sequence="i4",  # Whose cache it reads and writes.
    sampler="i4",  # Draws from this row's logits, unless it is idle.
    rope_offset="i4",  # Added to the position to index the RoPE table.
    active="i4",
    draft_depth="i4",  # How many of its request's tokens, up to its own, are draft tokens.
)


def row_fields(rows: Tensor, *names: str) -> list[Tensor]:
    """Returns the mask of active rows, then the named fields as int64 indices.

    The fields of inactive rows read as zero, which is always a valid index.
    """
    active = ROW.field(rows, "active") != 0
    return [active, *(ROW.field(rows, name).long().where(active, 0) for name in names)]


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def check_tensor(
    name: str, tensor: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> None:
    """Raises ValueError unless the tensor is None, or contiguous with this dtype, shape and device.

    Kernels get raw pointers, so this check is all that keeps a mistake from becoming an out-of-bounds write.
    """
    if tensor is None:
        return
    if tensor.dtype != dtype or tensor.shape != shape or tensor.device != device or not tensor.is_contiguous():
        raise ValueError(
            f"{name} is {tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}; "
            f"it must be contiguous {dtype} {shape} on {device}."
        )


def check_aligned(name: str, tensor: Tensor) -> None:
    """Raises ValueError unless the kernels can read the tensor with 16-byte loads."""
    if tensor.data_ptr() % 16:
        raise ValueError(f"{name} must start at a multiple of 16 bytes. Pass a copy instead of a view.")


def check_floats(name: str, table: Tensor | None, shape: tuple[int, int], device: torch.device) -> None:
    """Like check_tensor, for a float32 table that may be a range of another's columns."""
    if table is None:
        return
    if table.dtype != torch.float32 or table.shape != shape or table.device != device or table.stride(1) != 1:
        raise ValueError(
            f"{name} is {table.dtype} {tuple(table.shape)} with strides {table.stride()} on {table.device}; "
            f"it must be torch.float32 {shape} with contiguous rows on {device}."
        )


def absmax_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes to symmetric INT8 along the last axis. Returns the levels and each row's scale."""
    peak = values.abs().amax(dim=-1, keepdim=True).clamp_min(LEAST_PEAK)
    # This is a tensor because torch divides with a Python number by way of a rounded reciprocal.
    top = torch.full_like(peak, 127)
    return (values * (top / peak)).round().to(torch.int8), (peak / top)[..., 0]


def rms_normalized(x: Tensor, axes: tuple[int, ...], eps: float) -> Tensor:
    """An RMS norm over these axes, without a weight."""
    return x * (x.square().mean(dim=axes, keepdim=True) + eps).rsqrt()


def writing_rows(enabled: Tensor) -> Tensor:
    """Each enabled row's own number, and for every other row that of the first enabled one."""
    return torch.where(enabled, torch.arange(len(enabled), device=enabled.device), enabled.int().argmax())
