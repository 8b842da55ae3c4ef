"""The memory that an attention layer with an indexer takes, beyond its keys and values."""

import math
from dataclasses import dataclass

import torch

from orbitquant.kernels.attention import MOST_MASKED_BUDGETS, MOST_PICKED
from orbitquant.kernels.cache import TILE_POSITIONS
from orbitquant.kernels.index_cache import IndexCache
from orbitquant.kernels.indexer import MOST_PRODUCTS
from orbitquant.kernels.integer_attention import SEGMENT_POSITIONS
from orbitquant.kernels.limits import BLOCK_POSITIONS
from orbitquant.kernels.op import round_up
from orbitquant.kernels.sdpa import MASKED_ROWS, MOST_MASK_ELEMENTS
from orbitquant.runtime.families.layer_specs import AttentionSpec

_FLOAT_BYTES = 4
# The kernels take so many of a prompt's rows at a time.
_CPU_ROWS = 32
_GPU_ROWS = 256
_BF16_CHUNKS = 32  # A GPU splits the chosen positions of a BF16 cache into no more.
# The torch ops gather, widen and mask. These are for an element of a key, and for its product with a query.
_TORCH_ELEMENT_BYTES = 20
_TORCH_PRODUCT_BYTES = 40
_TORCH_MASK_BYTES = 8  # For an element of a mask: PyTorch makes a float of it, and it is built from several booleans.


@dataclass(frozen=True)
class IndexFootprint:
    """Upper estimates, in bytes. Layers of one shape have equal ones."""

    heads: int
    kv_heads: int
    head_size: int
    index_heads: int
    index_head_size: int
    budget: int

    @classmethod
    def of(cls, spec: AttentionSpec) -> "IndexFootprint":
        indexer = spec.indexer
        assert indexer
        return cls(
            spec.heads,
            spec.kv_heads,
            spec.head_size,
            indexer.heads,
            indexer.head_size,
            indexer.budget,
        )

    def row_bytes(self, positions: int, cache_dtype: torch.dtype, *, native: bool, on_gpu: bool) -> int:
        """The temporaries of one row that chooses among so many positions."""
        blocks = positions // BLOCK_POSITIONS
        if not native:
            scoring = self._torch_key_bytes(blocks) + blocks * self.index_heads * _TORCH_PRODUCT_BYTES
            return max(scoring, self._picked_elements(positions) * _TORCH_ELEMENT_BYTES)
        scores = blocks * _FLOAT_BYTES
        if not on_gpu:
            return scores
        parts = math.ceil(self._visible(positions) / SEGMENT_POSITIONS) if cache_dtype == torch.int8 else _BF16_CHUNKS
        return max(scores, self.heads * parts * (self.head_size + 4) * _FLOAT_BYTES)

    def prompt_bytes(self, rows: int, positions: int, cache_dtype: torch.dtype, *, native: bool, on_gpu: bool) -> int:
        """The temporaries of a prefill chunk that ends at this position."""
        if native:
            at_once = min(rows, _GPU_ROWS if on_gpu else _CPU_ROWS)
            return at_once * self.row_bytes(positions, cache_dtype, native=True, on_gpu=on_gpu)
        blocks = positions // BLOCK_POSITIONS
        products = min(rows * blocks * self.index_heads, MOST_PRODUCTS)
        peak = self._torch_key_bytes(blocks) + products * _TORCH_PRODUCT_BYTES
        masked = 0 if cache_dtype == torch.int8 else min(positions, MOST_MASKED_BUDGETS * self.budget)
        if masked < positions:
            for_a_row = self._picked_elements(positions)
            picked = min(rows * for_a_row, max(for_a_row, MOST_PICKED["cuda" if on_gpu else "cpu"]))
            peak = max(peak, picked * _TORCH_ELEMENT_BYTES)
        return max(peak, self._masking_bytes(rows, masked))

    def _masking_bytes(self, rows: int, positions: int) -> int:
        """What PyTorch's attention takes under a mask of the chosen blocks, with the copies of the keys and values."""
        mask = min(min(rows, MASKED_ROWS) * self.heads // self.kv_heads * positions, MOST_MASK_ELEMENTS)
        return positions * self.kv_heads * self.head_size * _TORCH_ELEMENT_BYTES + mask * _TORCH_MASK_BYTES

    def _visible(self, positions: int) -> int:
        return round_up(min(positions, self.budget + BLOCK_POSITIONS), TILE_POSITIONS)

    def _picked_elements(self, positions: int) -> int:
        return self._visible(positions) * self.kv_heads * self.head_size

    def _torch_key_bytes(self, blocks: int) -> int:
        """They are gathered, and then put in order as floats."""
        return 2 * blocks * self.index_head_size * _FLOAT_BYTES


def index_page_bytes(spec: AttentionSpec, page_size: int, cache_dtype: torch.dtype) -> int:
    """What a layer's indexer, if it has one, adds to a page."""
    if spec.indexer is None:
        return 0
    pairs = len(spec.rope.frequencies)
    page = IndexCache.empty(1, page_size, spec.indexer.head_size, pairs, cache_dtype, torch.device("meta"))
    return sum(tensor.nbytes for tensor in page.tensors())
