"""How much memory a model takes on a device, computed from its description without allocating any."""

import math
from dataclasses import dataclass

import torch

from orbitquant.kernels.backend import Backend
from orbitquant.kernels.cache import PAGE_POSITIONS, count_pages
from orbitquant.kernels.host import available_memory_bytes
from orbitquant.kernels.integer_attention import SEGMENT_POSITIONS
from orbitquant.kernels.limits import MAX_BIASES, MAX_DECODE_ROWS
from orbitquant.kernels.recurrent import CONVOLUTION_TAPS
from orbitquant.kernels.sdpa import MASKED_ROWS, MOST_MASK_ELEMENTS
from orbitquant.runtime.engine.index_footprint import IndexFootprint, index_page_bytes
from orbitquant.runtime.engine.sizes import (
    HEAD_ROWS,
    LONGEST_TWO_WAY_SPAN,
    PREFILL_CHUNKS,
    SHORT_PREFILL,
    context_bucket_for,
)
from orbitquant.runtime.engine.states import STORED_STATES
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.layer_specs import (
    AttentionSpec,
    ConvolutionSpec,
    LayerSpec,
    ProjectionSpec,
    RecurrenceSpec,
)

_FLOAT_BYTES = 4
_SNAPSHOT_SHARE = 1 / 8  # Of the host's available memory, which holds the snapshots of a GPU's states too.
_LEAST_SNAPSHOTS = 3
_MOST_SNAPSHOTS = 64
# A chunk is halved until its workspace takes no more of a GPU than this, since a small card needs the room for pages.
_CHUNK_SHARE = 1 / 32
_LEAST_GPU_CHUNK = 512
# On a GPU, a prompt of up to so many rows may keep partial results of attention as a step does, in so many bytes.
_SPLIT_PROMPT_ROWS = 256
_SPLIT_PROMPT_BYTES = 128 << 20
_RECORDED_ROWS = 48  # Recorded steps of 1 to 8 rows have 36, and those of all smaller context buckets add a third.
# The torch ops gather a row's keys and values, widen them and mask them. This is for one lane of one position.
_TORCH_STEP_BYTES = 20
_LARGEST_FLASH_HEAD = 256
_SAMPLERS = 1 + MAX_DECODE_ROWS


def weight_bytes(architecture: Architecture, layer_bits: float, table_bits: float) -> int:
    """The bytes of a model's matrices, given the mean bits of a weight in its layers and in its embedding and head."""
    tables = architecture.tables
    of_indexers = architecture.index_linears
    bits = 0.0
    for linear in architecture.linears():
        weight_bits = table_bits if linear in tables else layer_bits
        if linear in of_indexers:
            weight_bits = max(weight_bits, 8)
        bits += linear.inputs * linear.outputs * weight_bits
    return int(bits / 8)


@dataclass(frozen=True)
class PoolFootprint:
    """The pages of the layers that have one attention window."""

    page_bytes: int
    layer_page_bytes: int  # Of its largest layer.
    most_held: int | None  # The pages that a sequence holds at once under a sliding window.

    @property
    def page_cost(self) -> int:
        """The bytes to plan for a page. A pool grows a layer at a time, and then has that layer twice."""
        return self.page_bytes + self.layer_page_bytes

    def pages_for(self, length: int) -> int:
        """The most pages that a sequence of this length holds at once."""
        return min(count_pages(length), self.most_held or length)


class Footprint:
    """Upper estimates of all that a model allocates besides its weights, in bytes.

    A `length` is the number of positions of the longest sequence.
    """

    def __init__(
        self,
        architecture: Architecture,
        device_type: str,
        cache_dtype: torch.dtype,
        *,
        native: bool,
        quantized: bool,
        tower_bytes: int = 0,
        gpu_bytes: int | None = None,
    ) -> None:
        """`native` is false on the torch back end. `quantized` says that the inputs of products are.

        `tower_bytes` is what a vision tower takes at its peak, and `gpu_bytes` all the memory of a GPU.
        """
        self._tower_bytes = tower_bytes
        self._architecture = architecture
        self._cache_dtype = cache_dtype
        self._native = native
        self._on_gpu = device_type == "cuda"

        head = architecture.draft_head
        layers = [*architecture.layers, *(head.layers if head else ())]
        mixers = [layer.mixer for layer in layers]
        attentions = [mixer for mixer in mixers if isinstance(mixer, AttentionSpec)]
        self.state_bytes = sum(map(_state_bytes, layers))
        if head:
            self.state_bytes += _FLOAT_BYTES * head.state_size
        self.snapshots = self._most_snapshots()
        self.snapshot_bytes = 0 if self._on_gpu else self.state_bytes  # What one takes of this device's memory.
        self.row_bytes = _workspace_row_bytes(architecture, 1 if native and quantized else _FLOAT_BYTES)
        self._position_bytes = _table_row_bytes(attentions)
        self._attention_shapes = {
            _AttentionShape.of(layer.mixer, layer.qkv)
            for layer in layers
            if isinstance(layer.mixer, AttentionSpec) and not layer.mixer.indexer
        }
        self._indexed = {IndexFootprint.of(spec) for spec in attentions if spec.indexer}
        # PyTorch's attention copies the keys and values that it reads, and its last bits depend on the chunks.
        is_all_indexed = bool(self._indexed) and not self._attention_shapes
        self.has_native_prompts = native and (cache_dtype == torch.int8 or not self._on_gpu or is_all_indexed)

        self.chunk_size = PREFILL_CHUNKS[device_type]
        if gpu_bytes and self.has_native_prompts:
            while self.chunk_size > _LEAST_GPU_CHUNK and self.chunk_size * self.row_bytes > _CHUNK_SHARE * gpu_bytes:
                self.chunk_size //= 2
        self._longest_chunk = max(self.chunk_size, LONGEST_TWO_WAY_SPAN if architecture.has_two_way_spans else 0)
        # A model without attention has one empty pool.
        windows = dict.fromkeys(spec.window for spec in attentions if spec.stores) or [0]
        self.pools = {window: self._pool(window, attentions) for window in windows}

    @classmethod
    def of(
        cls,
        architecture: Architecture,
        backend: Backend,
        cache_dtype: torch.dtype,
        *,
        quantized: bool,
        tower_bytes: int = 0,
    ) -> "Footprint":
        device = backend.device
        return cls(
            architecture,
            device.type,
            cache_dtype,
            native=backend.name != "torch",
            quantized=quantized,
            tower_bytes=tower_bytes,
            gpu_bytes=torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None,
        )

    def total_bytes(self, length: int) -> int:
        """The peak of a model with this max_length, while it runs one sequence of that length."""
        return self.resting_bytes(length) + self.working_bytes(length, length) + self.page_bytes(length)

    def page_bytes(self, length: int) -> int:
        """One sequence's pages, with the room that their pools need to grow."""
        return sum(pool.page_cost * pool.pages_for(length) for pool in self.pools.values())

    def resting_bytes(self, length: int) -> int:
        """What is allocated once: recurrent states, position tables, a step's logits and the samplers."""
        sampler_bytes = _FLOAT_BYTES * (self._architecture.vocabulary + 2 * MAX_BIASES + length)
        return STORED_STATES * self.state_bytes + length * self._position_bytes + _SAMPLERS * sampler_bytes

    def working_bytes(self, length: int, max_length: int) -> int:
        """What comes and goes while it runs: a prefill's peak, the recorded steps and the snapshots.

        On a GPU, a vision tower takes turns with the prefill if memory is short, so that text loses little to it.
        """
        prefill = self.prefill_bytes(length)
        peak = max(prefill, self._tower_bytes) if self._on_gpu else prefill + self._tower_bytes
        return peak + self.steps_bytes(length, max_length) + self.snapshots * self.snapshot_bytes

    def prefill_bytes(self, length: int) -> int:
        """The peak of a prefill, or of scoring its tokens if that is more."""
        rows = min(self._longest_chunk, length)
        workspaces = (rows + 2 * SHORT_PREFILL) * self.row_bytes
        saved_state = self.state_bytes  # A chunk that runs out of memory starts again from it.
        # Scoring holds a chunk's hidden states, some logits, their log-softmax and a temporary of that size.
        scoring = rows * self._architecture.residual_width + 3 * min(HEAD_ROWS, length) * self._architecture.vocabulary
        attention = self._prompt_attention_bytes(rows, length)
        for layer in self._indexed:
            own = layer.prompt_bytes(rows, length, self._cache_dtype, native=self._native, on_gpu=self._on_gpu)
            attention = max(attention, own)
        return max(workspaces + saved_state + attention, _FLOAT_BYTES * scoring)

    def steps_bytes(self, length: int, max_length: int) -> int:
        """What the recorded steps may take together, with the copy of the samplers' history that a capture makes."""
        # On the torch ops a step's temporaries are far larger. A GPU's graph keeps them, and a CPU frees them at once.
        torch_rows = MAX_DECODE_ROWS if self._on_gpu else 2
        rows = _RECORDED_ROWS if self._native else torch_rows
        return self.step_bytes(rows, min(context_bucket_for(length), max_length)) + _SAMPLERS * _FLOAT_BYTES * length

    def step_bytes(self, rows: int, positions: int) -> int:
        """The buffers of one recorded step that attends over so many positions."""
        scratch = self._dense_scratch_bytes(positions)
        for layer in self._indexed:
            own = layer.row_bytes(positions, self._cache_dtype, native=self._native, on_gpu=self._on_gpu)
            scratch = max(scratch, own)
        return rows * (self.row_bytes + scratch)

    def _dense_scratch_bytes(self, positions: int) -> int:
        """What attention without an indexer takes for one row of a step."""
        segments = math.ceil(positions / SEGMENT_POSITIONS)
        scratch = 0
        for shape in self._attention_shapes:
            if not self._native:
                scratch = max(scratch, positions * shape.kv_heads * shape.head_size * _TORCH_STEP_BYTES)
            elif self._on_gpu:
                scratch = max(scratch, shape.heads * segments * (shape.head_size + 4) * _FLOAT_BYTES)
        return scratch

    def _most_snapshots(self) -> int:
        """How many snapshots of the recurrent state the host has room for."""
        if not self.state_bytes:
            return 0
        host_bytes = self.state_bytes
        if self._on_gpu:  # torch rounds a pinned buffer up to a power of two.
            host_bytes = 1 << (self.state_bytes - 1).bit_length()
        fitting = int(_SNAPSHOT_SHARE * available_memory_bytes()) // host_bytes
        return min(max(fitting, _LEAST_SNAPSHOTS), _MOST_SNAPSHOTS)

    def _prompt_attention_bytes(self, rows: int, length: int) -> int:
        """What one layer's attention takes for a chunk. PyTorch's has copies of the keys and values, and any mask."""
        if self.has_native_prompts:
            partials = self._dense_scratch_bytes(length)
            return min(min(rows, _SPLIT_PROMPT_ROWS) * partials, _SPLIT_PROMPT_BYTES)
        peak = 0
        for shape in self._attention_shapes:
            keys = min(length, shape.window + rows) if shape.window else length
            is_wide = shape.has_key_bias or self._cache_dtype == torch.float32 or not self._on_gpu
            one_copy = 2 * keys * shape.kv_heads * shape.head_size * (_FLOAT_BYTES if is_wide else 2)
            group = shape.heads // shape.kv_heads
            mask = min(min(rows, MASKED_ROWS) * group * keys, MOST_MASK_ELEMENTS) * (1 + _FLOAT_BYTES)
            has_flash_kernel = not (is_wide or shape.window or shape.has_sinks or shape.head_size > _LARGEST_FLASH_HEAD)
            copies = 3 if shape.has_sinks else 2  # The sink joins a further copy, as one more key.
            peak = max(peak, copies * one_copy + (0 if has_flash_kernel else mask))
        return peak

    def _pool(self, window: int, attentions: list[AttentionSpec]) -> PoolFootprint:
        scale_bytes = _FLOAT_BYTES if self._cache_dtype == torch.int8 else 0
        layers = [
            2 * PAGE_POSITIONS * spec.kv_heads * (spec.head_size * self._cache_dtype.itemsize + scale_bytes)
            + index_page_bytes(spec, PAGE_POSITIONS, self._cache_dtype)
            for spec in attentions
            if spec.stores and spec.window == window
        ]
        most_held = count_pages(window + self._longest_chunk) + 1 if window else None
        return PoolFootprint(sum(layers), max(layers, default=0), most_held)


@dataclass(frozen=True)
class _AttentionShape:
    """What decides the size of an attention layer's temporaries. A model has only a few different ones."""

    heads: int
    kv_heads: int
    head_size: int
    window: int
    has_key_bias: bool
    has_sinks: bool

    @classmethod
    def of(cls, spec: AttentionSpec, qkv: ProjectionSpec) -> "_AttentionShape":
        has_key_bias = any(each.bias for each in qkv.linears)
        return cls(spec.heads, spec.kv_heads, spec.head_size, spec.window, has_key_bias, spec.sinks is not None)


def _state_bytes(layer: LayerSpec) -> int:
    mixer = layer.mixer
    floats = 0
    if isinstance(mixer, RecurrenceSpec):
        floats = (CONVOLUTION_TAPS - 1) * mixer.channels + mixer.heads * mixer.value_size * mixer.key_size
    elif isinstance(mixer, ConvolutionSpec):
        floats = mixer.state_size
    if layer.streams and layer.streams.ngrams:
        floats += layer.streams.ngrams.convolution.state_size
    return _FLOAT_BYTES * floats


def _table_row_bytes(attentions: list[AttentionSpec]) -> int:
    """One position's row in each table of RoPE and of query scales."""
    ropes = {spec.rope for spec in attentions}
    floats = sum(2 * len(rope.frequencies) * (1 if rope.long_frequencies is None else 2) for rope in ropes)
    return _FLOAT_BYTES * (floats + len({spec.query_growth for spec in attentions if spec.query_growth}))


def _workspace_row_bytes(architecture: Architecture, activation_bytes: int) -> int:
    """The bytes of a Workspace for each of its rows. Layers share the buffers that have the same use and width."""
    width = architecture.width
    floats = {
        ("residual", architecture.residual_width),
        ("normalized", width),
        ("sublayer", width),
        ("unquantized input", width),
    }
    inputs = {("row", width)}
    if architecture.draft_head:
        floats |= {("joined", 2 * width), ("draft's residual", architecture.residual_width)}
        inputs.add(("row", 2 * width))
    if architecture.layer_inputs:
        floats |= {(use, architecture.layer_inputs.table.inputs) for use in ("layer inputs", "projected")}
    for layer in architecture.layers:
        mixed = layer.out.inputs
        floats |= {("qkv", layer.mixer_inputs), ("mixed", mixed)}
        inputs.add(("row", mixed))
        if isinstance(layer.mixer, RecurrenceSpec):
            floats |= {("convolved", layer.mixer.channels), ("read", mixed), ("ungated", mixed)}
        elif isinstance(layer.mixer, AttentionSpec):
            floats |= {("queries", mixed), ("ungated", mixed if layer.mixer.gated else 0)}
            if layer.mixer.indexer:
                floats.add(("chosen blocks", layer.mixer.indexer.most_chosen + 1))
        for mlp in filter(None, (layer.mlp, layer.own_input)):
            floats.add(("inner", mlp.up.outputs))
            inputs.add(("row", mlp.up.outputs))
        if layer.streams:
            all_streams = layer.streams.count * width
            floats |= {("normalized streams", all_streams), ("mixer's gates", layer.streams.count**2)}
            floats |= {("of streams", projection.outputs) for projection in layer.streams.projections}
            inputs |= {("row", projection.inputs) for projection in layer.streams.projections}
            if layer.streams.ngrams:
                floats.add(("n-grams", layer.streams.ngrams.table.width))
        experts = layer.experts
        if experts:
            inner = experts.chosen * experts.mlps[0].up.outputs
            floats |= {("router", len(experts.mlps) + 1), ("blended", width), ("total", width)}
            floats |= {("slots' inner", inner), ("slots' results", experts.chosen * width)}
            inputs.add(("slots", inner))
    # The widest buffer counts twice, which stands for the rows' scales and routing and for a kernel's own scratch.
    widths = [size for _, size in floats]
    return _FLOAT_BYTES * (sum(widths) + max(widths)) + activation_bytes * sum(size for _, size in inputs)
