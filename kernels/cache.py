"""One layer's KV cache, as the ops see it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from orbitquant.kernels.op import check_aligned, check_tensor

MAX_HEAD_SIZE = 512
PAGE_POSITIONS = 128


def count_pages(positions: int) -> int:
    return -(-positions // PAGE_POSITIONS)


@dataclass(frozen=True, eq=False)
class Cache:
    """Keys and values [pages, heads, page_size, head_size]. INT8 ones have a scale for each position and head.

    Row s of the page table lists the pages of sequence s. Without a table, it has the single page s, of any size.
    """

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None
    value_scales: Tensor | None
    page_table: Tensor | None = None  # int32 [sequences, pages]; it may be a wider table's first columns.

    @classmethod
    def empty(cls, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> "Cache":
        def scales() -> Tensor | None:
            return torch.empty(shape[:3], device=device) if dtype == torch.int8 else None

        keys = torch.empty(shape, dtype=dtype, device=device)
        return cls(keys, torch.empty_like(keys), scales(), scales())

    def __post_init__(self) -> None:
        for name in ("keys", "values"):
            check_tensor(name, getattr(self, name), self.keys.dtype, self.keys.shape, self.keys.device)
            check_aligned(name, getattr(self, name))
        for name in ("key_scales", "value_scales"):
            check_tensor(name, getattr(self, name), torch.float32, self.keys.shape[:3], self.keys.device)
        if self.keys.shape[:3].numel() > 2**32:
            raise ValueError(f"a cache of shape {tuple(self.keys.shape)} holds more than 2^32 keys.")
        if self.page_table is not None:
            check_tensor(
                "a page table's row", self.page_table[0], torch.int32, self.page_table.shape[1:], self.keys.device
            )
            if self.page_size != PAGE_POSITIONS:
                raise ValueError(f"a page table needs pages of {PAGE_POSITIONS} positions, not {self.page_size}.")

    @property
    def heads(self) -> int:
        return self.keys.shape[1]

    @property
    def page_size(self) -> int:
        return self.keys.shape[2]

    @property
    def head_size(self) -> int:
        return self.keys.shape[3]

    @property
    def table_stride(self) -> int:
        return 0 if self.page_table is None else self.page_table.stride(0)

    @property
    def capacity(self) -> int:
        """The most positions that one sequence can have."""
        return self.page_size * (1 if self.page_table is None else self.page_table.shape[1])

    def tensors(self) -> list[Tensor]:
        return [t for t in (self.keys, self.values, self.key_scales, self.value_scales) if t is not None]

    def locate(self, sequences: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The page that holds each position, and its place in that page."""
        if self.page_table is None:
            return sequences, positions
        return self.page_table[sequences, positions // PAGE_POSITIONS].long(), positions % PAGE_POSITIONS

    def gather(self, sequences: Tensor | slice, begin: int, end: int) -> list[Tensor]:
        """Positions [begin, end) of some sequences, as stored: [sequences, heads, positions, ...] of each tensor."""
        if self.page_table is None:
            return [tensor[:, :, begin:end][sequences] for tensor in self.tensors()]
        pages = self.page_table[:, begin // PAGE_POSITIONS : count_pages(end)][sequences]
        whole_pages = (tensor[pages].transpose(1, 2).flatten(2, 3) for tensor in self.tensors())
        return [tensor.narrow(2, begin % PAGE_POSITIONS, end - begin) for tensor in whole_pages]

    def read(
        self, sequences: Tensor | slice, begin: int, end: int, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """Like `gather`, but returns just the keys and the values, dequantized."""
        keys, values, *scales = self.gather(sequences, begin, end)
        if not scales:
            return keys.to(dtype), values.to(dtype)
        return _dequantize(keys, scales[0], dtype), _dequantize(values, scales[1], dtype)


def _dequantize(levels: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns levels * scales as `dtype`. The product is computed in float32, but never stored in that width."""
    return torch.mul(levels, scales[..., None], out=levels.new_empty(levels.shape, dtype=dtype))
