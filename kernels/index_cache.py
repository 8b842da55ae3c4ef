"""What an indexer keeps in its layer's pages. `IndexCache` in csrc/ops/indexer.h describes how it lies in memory."""

from dataclasses import dataclass

import torch
from torch import Tensor

from orbitquant.kernels.limits import BLOCK_POSITIONS
from orbitquant.kernels.op import check_aligned, check_tensor, round_up

PAGE_BLOCKS = 32
_WORD_BYTES = 4


@dataclass(frozen=True, eq=False)
class IndexCache:
    """A key for each complete block of positions, and all that it is made from.

    Beside a float32 cache all of it is float32. Beside any other, the blocks' keys are rotated and INT8.
    """

    token_keys: Tensor  # BF16 [pages, blocks, BLOCK_POSITIONS - 1, head_size]: of all positions but a block's last
    angles: Tensor  # float32 [pages, blocks, 2 * pairs]: RoPE's row for a block's first position
    keys: Tensor  # [pages, blocks, head_size], in an order that only `keys_by_block` can address
    scales: Tensor | None  # float32 [pages, blocks], for INT8 keys

    @classmethod
    def empty(
        cls, pages: int, page_size: int, head_size: int, pairs: int, cache_dtype: torch.dtype, device: torch.device
    ) -> "IndexCache":
        """The one that goes with a cache of this type."""
        blocks = (pages, round_up(page_size, PAGE_BLOCKS * BLOCK_POSITIONS) // BLOCK_POSITIONS)
        is_exact = cache_dtype == torch.float32
        token_dtype = torch.float32 if is_exact else torch.bfloat16
        return cls(
            torch.empty(*blocks, BLOCK_POSITIONS - 1, head_size, dtype=token_dtype, device=device),
            torch.empty(*blocks, 2 * pairs, device=device),
            torch.empty(*blocks, head_size, dtype=torch.float32 if is_exact else torch.int8, device=device),
            None if is_exact else torch.empty(blocks, device=device),
        )

    def __post_init__(self) -> None:
        device = self.keys.device
        blocks = self.keys.shape[:2]
        is_exact = self.scales is None
        token_shape = (*blocks, BLOCK_POSITIONS - 1, self.head_size)
        check_tensor("token_keys", self.token_keys, torch.float32 if is_exact else torch.bfloat16, token_shape, device)
        check_tensor("angles", self.angles, torch.float32, (*blocks, self.angles.shape[-1]), device)
        check_tensor("the blocks' keys", self.keys, torch.float32 if is_exact else torch.int8, self.keys.shape, device)
        check_tensor("the blocks' scales", self.scales, torch.float32, blocks, device)
        check_aligned("the blocks' keys", self.keys)
        if self.page_blocks % PAGE_BLOCKS or self.head_size % 16:
            raise ValueError(f"an indexer cannot keep {self.page_blocks} keys of {self.head_size} in a page.")

    @property
    def page_blocks(self) -> int:
        return self.keys.shape[1]

    @property
    def head_size(self) -> int:
        return self.keys.shape[2]

    def tensors(self) -> list[Tensor]:
        return [part for part in (self.token_keys, self.angles, self.keys, self.scales) if part is not None]

    def written_at(self, pages: Tensor, offsets: Tensor) -> list[Tensor]:
        """For each of `tensors`, what the positions at these offsets in these pages have written: [positions, any].

        A position that writes nothing to a tensor has zeros.
        """
        blocks = offsets // BLOCK_POSITIONS
        places = offsets % BLOCK_POSITIONS
        ends_block = (places == BLOCK_POSITIONS - 1)[:, None]
        keys = keys_by_block(self.keys)[pages, blocks // PAGE_BLOCKS, blocks % PAGE_BLOCKS]
        written = [
            self.token_keys[pages, blocks, places.clamp_max(BLOCK_POSITIONS - 2)].where(~ends_block, 0),
            self.angles[pages, blocks].where(places[:, None] == 0, 0),
            keys.flatten(1).where(ends_block, 0),
        ]
        if self.scales is not None:
            written.append(self.scales[pages, blocks][:, None].where(ends_block, 0))
        return written

    def element_positions(self) -> list[Tensor]:
        """For each of `tensors`, the position that writes each element of a page: int16 [1, ...] on the CPU."""
        firsts = BLOCK_POSITIONS * torch.arange(self.page_blocks, dtype=torch.int16)
        lasts = firsts + BLOCK_POSITIONS - 1
        pages = [torch.empty(1, *tensor.shape[1:], dtype=torch.int16) for tensor in self.tensors()]
        token_keys, angles, keys, *scales = pages
        token_keys.copy_(firsts[:, None, None] + torch.arange(BLOCK_POSITIONS - 1)[:, None])
        angles.copy_(firsts[:, None])
        keys_by_block(keys).copy_(lasts.view(-1, PAGE_BLOCKS, 1, 1))
        for each in scales:
            each.copy_(lasts)
        return pages


def keys_by_block(keys: Tensor) -> Tensor:
    """A view of stored keys [..., blocks, head_size]: [..., run of PAGE_BLOCKS, block in the run, word, element]."""
    *outer, blocks, head_size = keys.shape
    return keys.view(*outer, blocks // PAGE_BLOCKS, head_size // _WORD_BYTES, PAGE_BLOCKS, -1).transpose(-3, -2)
