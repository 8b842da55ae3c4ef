"""Reads the settings of Qwen4's indexer, which chooses the positions that a query attends to."""

from typing import Any

from orbitquant.kernels.cache import MAX_HEAD_SIZE
from orbitquant.kernels.limits import BLOCK_POSITIONS, MAX_INDEX_BUDGET, MAX_INDEX_HEADS
from orbitquant.runtime.families import llama
from orbitquant.runtime.families.config import refuse, whole_number
from orbitquant.runtime.families.layer_specs import IndexerSpec

_HEAD_SIZE_STEP = 16


def indexer_spec(config: Any, layer_index: int) -> IndexerSpec:
    """A layer's indexer. Transformers has checked that it has one head of keys, and that RoPE fits into it."""
    if config.indexer_n_heads is None:
        refuse("indexer_n_heads", None, "but its attention needs an indexer")
    if config.indexer_compress_ratio != BLOCK_POSITIONS:
        refuse("indexer_compress_ratio", config.indexer_compress_ratio, f"but it must be {BLOCK_POSITIONS}")
    size = whole_number(config, "indexer_head_dim", _HEAD_SIZE_STEP, MAX_HEAD_SIZE)
    if size % _HEAD_SIZE_STEP:
        refuse("indexer_head_dim", size, f"but it must be a multiple of {_HEAD_SIZE_STEP}")
    return IndexerSpec(
        heads=whole_number(config, "indexer_n_heads", 1, MAX_INDEX_HEADS),
        head_size=size,
        budget=whole_number(config, "indexer_budget", BLOCK_POSITIONS, MAX_INDEX_BUDGET),
        query_norm=llama.norm(config, layer_index, "self_attn.indexer.q_layernorm", size),
        key_norm=llama.norm(config, layer_index, "self_attn.indexer.k_layernorm", size),
    )
