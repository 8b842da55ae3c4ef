"""Models to time: real ones by name, or random weights in a real model's shape, which need no network."""

import argparse
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from orbitquant.formats.checkpoint import ACTIVATIONS, Checkpoint, Linear
from orbitquant.formats.layouts import TILE_ROWS
from orbitquant.formats.tensor_files import TensorFiles
from orbitquant.kernels.cache import PAGE_POSITIONS
from orbitquant.kernels.candidates import CANDIDATE_TILES
from orbitquant.method.codebook import Codebook
from orbitquant.method.rotation import Rotation
from orbitquant.method.trellis import TRELLISES
from orbitquant.method.weights import GROUP_COLUMNS, Basis, Weight
from orbitquant.runtime.families import describe
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.load import load_text_model
from orbitquant.runtime.network.ngram_table import hash_count
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.quantize.widths import choose_widths
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.store.placed_model import PlacedModel
from orbitquant.runtime.store.placement import place
from orbitquant.runtime.store.repository import Repository
from orbitquant.runtime.store.sources import open_folder
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.text.model import TextModel

_LLAMA = dict(hidden_size=2048, num_key_value_heads=8, tie_word_embeddings=True, max_position_embeddings=32768)
_QWEN = _LLAMA | dict(model_type="qwen3", num_hidden_layers=28, intermediate_size=6144, num_attention_heads=16)
_GRANITE = _LLAMA | dict(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, vocab_size=49155)
# A part has a few layers of the real shape, and a small vocabulary, so that its head weighs no more than in the whole.
_QWEN_PART = _QWEN | dict(
    num_hidden_layers=8, num_attention_heads=32, num_key_value_heads=4, head_dim=128, vocab_size=16384
)
_QWEN3_5_PART = _QWEN_PART | dict(hidden_size=2560, intermediate_size=9216, num_attention_heads=16, head_dim=256)
# Qwen4-35B-A3B's own config was not to be had. These are Qwen3.5-35B-A3B's widths, and Qwen3.8-Flash-Next's settings.
_QWEN4 = (
    dict(model_type="qwen4_moe_text", hidden_size=2048, num_hidden_layers=40, vocab_size=248320, eos_token_id=2)
    | dict(num_attention_heads=16, num_key_value_heads=2, head_dim=256, max_position_embeddings=262144)
    | dict(rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25))
    | dict(linear_num_key_heads=16, linear_num_value_heads=32, output_gate_type="sigmoid")
    | dict(num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512)
    | dict(indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=128, indexer_budget=2048, indexer_compress_ratio=4)
    | dict(hc_count=4, hc_lowrank=320, ple_layer_ids=[2])
    | dict(ngram_vocab_size_base=20_000)  # A real table has a thousand times the rows, which all stay on disk.
)
_GPT_OSS_PART = dict(hidden_size=2880, num_hidden_layers=4, vocab_size=16384, max_position_embeddings=131072) | dict(
    num_attention_heads=64, num_key_value_heads=8, head_dim=64, attention_bias=True
)
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": _LLAMA
    | dict(model_type="llama", num_hidden_layers=16, intermediate_size=8192, num_attention_heads=32, vocab_size=128256),
    "smollm2-135m": _LLAMA
    | dict(model_type="llama", num_hidden_layers=30, hidden_size=576, intermediate_size=1536, vocab_size=49152)
    | dict(num_attention_heads=9, num_key_value_heads=3, head_dim=64),
    "smollm2-360m": _LLAMA
    | dict(model_type="llama", num_hidden_layers=32, hidden_size=960, intermediate_size=2560, vocab_size=49152)
    | dict(num_attention_heads=15, num_key_value_heads=5),
    "qwen3-1.7b": _QWEN | dict(vocab_size=151936),
    # The stage that writes codes: Qwen3's layers, and the 32,769 rows of the head that it may draw from.
    "yue2-3b": _QWEN | dict(vocab_size=32769, tie_word_embeddings=False),
    "granite-1b-a400m": _GRANITE
    | dict(model_type="granitemoe", intermediate_size=512, num_local_experts=32, num_experts_per_tok=8),
    "granite-active": _GRANITE | dict(model_type="granite", intermediate_size=4096),
    "qwen3-8b-part": _QWEN_PART | dict(hidden_size=4096, intermediate_size=12288, num_key_value_heads=8),
    "qwen3-30b-a3b-part": _QWEN_PART
    | dict(model_type="qwen3_moe", num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
    "qwen3-active-part": _QWEN_PART,
    "gpt-oss-20b-part": _GPT_OSS_PART
    | dict(model_type="gpt_oss", num_local_experts=32, num_experts_per_tok=4, intermediate_size=2880)
    | dict(quantization_config=dict(quant_method="mxfp4")),
    "gpt-oss-active-part": _GPT_OSS_PART | dict(model_type="llama", intermediate_size=4 * 2880),
    "qwen3.5-4b-part": _QWEN3_5_PART
    | dict(model_type="qwen3_5_text", linear_num_key_heads=16, linear_num_value_heads=32),
    "qwen3.5-4b": _QWEN3_5_PART
    | dict(model_type="qwen3_5_text", linear_num_key_heads=16, linear_num_value_heads=32)
    | dict(num_hidden_layers=32, vocab_size=248320),
    "qwen3.5-dense-part": _QWEN3_5_PART | dict(num_attention_heads=24),
    "qwen4-35b-a3b": _QWEN4,
    "qwen4-35b-a3b-part": _QWEN4 | dict(num_hidden_layers=8, vocab_size=16384),
    "qwen4-active-part": _QWEN_PART | dict(intermediate_size=9216, tie_word_embeddings=False),
    "tiny-mtp": _QWEN
    | dict(model_type="qwen3_5_text", num_hidden_layers=1, hidden_size=256, intermediate_size=128, vocab_size=4352)
    | dict(head_dim=32, layer_types=["full_attention"]),
    "tiny": _QWEN | dict(num_hidden_layers=1, hidden_size=128, intermediate_size=128, vocab_size=4352, head_dim=16),
}


class RandomCheckpoint(Checkpoint):
    """A checkpoint that draws each tensor as it is read, already in its recipe's format."""

    def __init__(self, architecture: Architecture, recipe: str, bits: float) -> None:
        super().__init__(_random_ngram_tables(architecture))
        self.recipe = recipe
        self.activations = ACTIVATIONS[recipe]
        self._widths = choose_widths(architecture.layers, bits, costs={})
        self._shapes = architecture.shapes()
        self._with_8_bits = architecture.tables | architecture.index_linears
        self.bases = {width: Basis(Rotation.draw(width)) for width in {m.inputs for m in architecture.linears()}}

    def weight(self, linear: Linear) -> Weight:
        rows = linear.outputs
        width = linear.inputs
        levels = (
            torch.empty(rows, width // 8, dtype=torch.int64).random_(-(2**63), None).view(torch.int8).clamp_min_(-127)
        )
        if self.recipe == "none":
            return Weight.dense(levels.bfloat16().mul_(width**-0.5 / 74))
        if linear in self._with_8_bits:
            return Weight(levels, width, torch.full((rows,), width**-0.5 / 74), None, self.bases[width])
        if linear.mxfp4:
            exponents = torch.full((rows, width // GROUP_COLUMNS), 127 + round(math.log2(width**-0.5 / 6)))
            return Weight.mxfp4(levels.view(torch.uint8)[:, : width // 2], exponents.byte())
        bits = self._widths.get(linear, 4)
        if bits in TRELLISES and self.recipe == "w4a8":
            trellis = TRELLISES[bits]
            scales = torch.full((rows,), 0.5 * width**-0.5 / trellis.deviation)
            return Weight(levels.view(torch.uint8)[:, : width // 2], width, scales, trellis, self.bases[width])
        codes = levels.view(torch.uint8)[:, : width * bits // 8]
        return Weight(codes, width, torch.full((rows,), 0.5), self.codebook(width, bits), self.bases[width])

    def _find_codebook(self, width: int, bits: int) -> Codebook:
        return super()._find_codebook(width, bits).on_small_levels(width)

    def tensor(self, name: str) -> Tensor:
        shape = self._shapes[name]
        return torch.ones(shape) if len(shape) == 1 else torch.randn(shape) * shape[-1] ** -0.5


def _random_ngram_tables(architecture: Architecture) -> TensorFiles:
    """The model's n-gram tables, in files that last as long as they are open."""
    with tempfile.TemporaryDirectory() as folder:
        paths = []
        for table in architecture.ngram_tables:
            hashes = hash_count(table)
            rows_for_a_hash = table.rows // hashes
            tensors = {
                "layer_multipliers": torch.randint(1 << 40, (table.ngram_size,)) | 1,
                "ngram_heads_vocab_sizes": torch.full((hashes,), rows_for_a_hash),
                "ngram_heads_offsets": torch.arange(hashes) * rows_for_a_hash,
                "ngram_embedding.weight": torch.randn(table.rows, table.width // hashes, dtype=torch.bfloat16),
            }
            paths.append(Path(folder, f"{table.name}.safetensors"))
            save_file({f"{table.name}.{name}": tensor for name, tensor in tensors.items()}, paths[-1])
        return TensorFiles(paths)


def add_cases_flag(flags: argparse.ArgumentParser) -> None:
    """Adds --cases: models with the positions in their caches, by default those that have an aim on an H100."""

    def case(text: str) -> tuple[str, int]:
        name, _, positions = text.rpartition(":")
        return name, int(positions)

    default = [("llama-3.2-1b", 128), ("yue2-3b", 4096)]
    flags.add_argument("--cases", type=case, nargs="+", default=default, help="each as MODEL:POSITIONS")


def settings(name: str) -> dict[str, Any]:
    return SHAPES.get(name.partition("@")[0]) or open_folder(name).settings


def load(name: str, options: LoadOptions) -> TextModel:
    """Loads one of SHAPES, a folder or a hub id. The model does not speculate, so that a step is a token.

    A shape has 4 bits, or with a name like llama-3.2-1b@4.5 that mean width.
    """
    options = replace(options, speculation=False)
    shape, _, bits = name.partition("@")
    if shape not in SHAPES:
        return load_text_model(name, options)
    checkpoint = RandomCheckpoint(describe(SHAPES[shape]), options.recipe or "w4a8", float(bits or 4))
    return load_checkpoint(name, SHAPES[shape], checkpoint, options)


def load_checkpoint(name: str, config: dict[str, Any], checkpoint: Checkpoint, options: LoadOptions) -> TextModel:
    """Loads a model that has no files."""
    folder = ModelFolder(name, Path(__file__).parent, config, describe(config), checkpoint, Repository(name, ()))
    loader = Loader(checkpoint, place(options, []).backend, checkpoint.activations, options.fuse_rms_quant)
    model = TextModel(PlacedModel(name, folder, loader, options, ()))
    model.warm_up()
    return model


def prompt(length: int) -> list[int]:
    return [100 + index * 7 % 4000 for index in range(length)]


def step_bytes(model: TextModel, positions: int) -> int:
    """What one decode step has to read, and of recurrent states to write."""
    network = model.network
    head = model.network.head.matrix
    head_bytes = head.nbytes
    coarse = network.head.coarse
    if coarse:
        head_bytes = coarse.matrix.nbytes + head.row_range(0, CANDIDATE_TILES * TILE_ROWS).nbytes
    states = model.scheduler.decoder.cache.states
    state_bytes = 2 * states.table[0].nbytes if states else 0  # A step reads them and writes them.
    layer_bytes = network.layer_bytes(chosen_only=True) + _streams_vector_bytes(network.architecture)
    return layer_bytes + head_bytes + _attended_bytes(model, positions) + state_bytes


def _streams_vector_bytes(architecture: Architecture) -> int:
    """The float32 norms and gate weights of hyper-connections. Their matrices count among the layers'."""
    shapes = [shape for layer in architecture.layers if layer.streams for shape in layer.streams.shapes().values()]
    return 4 * sum(map(math.prod, shapes))


def _attended_bytes(model: TextModel, positions: int) -> int:
    """What a step reads of the cache. Under an indexer, that is each block's key and only the chosen positions."""
    total = cache_bytes(model, positions)
    for pool in model.scheduler.decoder.cache.pools:
        for mixer, cache in pool.caches.items():
            if mixer.spec.indexer and cache.index:
                total -= (cache.index.token_keys[0].nbytes + cache.index.angles[0].nbytes) * positions // PAGE_POSITIONS
                tensors = (cache.keys, cache.values, cache.key_scales, cache.value_scales)
                page_bytes = sum(tensor[0].nbytes for tensor in tensors if tensor is not None)
                total -= page_bytes * max(0, positions - mixer.spec.indexer.budget) // PAGE_POSITIONS
    return total


def cache_bytes(model: TextModel, positions: int) -> int:
    return sum(pool.page_bytes for pool in model.scheduler.decoder.cache.pools) * positions // PAGE_POSITIONS
