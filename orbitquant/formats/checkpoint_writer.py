"""Writes a quantized model's tensors and manifest, in the newest format of docs/format.md."""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.files import write_json
from orbitquant.formats.checkpoint import Linear, Stack
from orbitquant.formats.layouts import CPU_LAYOUT
from orbitquant.formats.manifest import write_manifest
from orbitquant.formats.quantized_format import TiledCheckpoint
from orbitquant.formats.tiling import tile_codes
from orbitquant.method.rounding import COARSE_CODEBOOK
from orbitquant.method.trellis import Trellis
from orbitquant.method.weights import Encoding, Weight

_SHARD_BYTES = 512 << 20
_CACHE_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2 << 20
_WORDS_IN_A_WRITE = 4 << 20  # A write copies its bytes twice, and a table can have gigabytes.


@dataclass
class _Shard:
    """The tensors that wait to be written to one file."""

    save: Callable[[dict[str, Tensor], Path], None]
    series: str = "weights"  # How the names of its files begin.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    nbytes: int = 0


class CheckpointWriter:
    """Writes shards as they fill, so a model never has to be in memory whole."""

    def __init__(self, folder: Path, file_mode: int, extends: TiledCheckpoint | None = None) -> None:
        """With `extends`, the folder gets only further shards for that checkpoint, and a manifest that lists all."""
        self._folder = folder
        self._extends = extends
        self._file_mode = file_mode
        self._tiles = _Shard(_save_aligned)
        self._others = _Shard(save_file)
        self._tower = _Shard(save_file, "tower")
        self._shard_counts = {"weights": len(extends.files.paths) if extends else 0, "tower": 0}
        self._names: set[str] = set()
        self._stacks: dict[str, Any] = {}
        self.module_bytes: dict[str, int] = {}  # The size of each module's codes and scales.

    def add_tensor(self, name: str, tensor: Tensor) -> None:
        if self._extends and name in self._extends.files:
            if not torch.equal(self._extends.tensor(name), tensor.cpu()):
                raise InputError(f"its {name} is not the one that this release makes.")
        elif name not in self._names:  # Modules share rotations and codebooks, so those are added repeatedly.
            self._names.add(name)
            self._add_to(self._others, name, tensor)

    def add_tower_tensor(self, name: str, tensor: Tensor) -> None:
        self._add_to(self._tower, name, tensor)

    def add_config(self, name: str, settings: dict[str, Any]) -> None:
        """Writes a JSON file, which the manifest will list."""
        write_json(self._folder / name, settings)

    def add_stack(self, stack: Stack, weights: Sequence[Weight]) -> None:
        """Adds the modules that run as one matrix. `weights` has one entry for each, and all are of one kind."""
        for linear, weight in zip(stack.linears, weights, strict=True):
            self._add_module(linear, weight)
        if weights[0].is_dense:
            return

        encoding = _encoding_of(weights[0])
        codes = weights[0].data if len(weights) == 1 else torch.cat([weight.data for weight in weights])
        if stack.row_order is not None:
            codes = codes[stack.row_order]
            self.add_tensor(f"{stack.name}.rows", stack.row_order.int())
        tiles = tile_codes(codes, CPU_LAYOUT, encoding.bits, weights[0].columns)
        self._add_to(self._tiles, f"{stack.name}.tiles", tiles)
        modules = [{"name": linear.name, "rows": linear.outputs} for linear in stack.linears]
        self._stacks[stack.name] = {"encoding": encoding.value, "modules": modules}

    def finish(self, description: dict[str, Any]) -> None:
        """Writes the last shards, and the manifest with these further keys."""
        self._flush(self._tiles)
        self._flush(self._others)
        self._flush(self._tower)
        earlier = self._extends.manifest if self._extends else {}
        write_manifest(self._folder, earlier | description | {"stacks": earlier.get("stacks", {}) | self._stacks})

    def _add_module(self, linear: Linear, weight: Weight) -> None:
        """Adds all of a module's weight but its codes."""
        name = linear.name
        width = linear.inputs
        self.module_bytes[name] = weight.data.nbytes
        if weight.is_dense:
            self.add_tensor(f"{name}.weight", weight.data.T if linear.transposed else weight.data)
            return

        assert weight.scales is not None
        self.add_tensor(f"{name}.scales", weight.scales)
        if isinstance(weight.codebook, Trellis):
            self.module_bytes[name] = weight.data.nbytes * weight.codebook.bits // 4
        self.module_bytes[name] += weight.scales.nbytes
        if weight.basis is None:  # MXFP4 is not rotated, and its values are fixed.
            return
        if weight.basis.channel_scales is not None:
            channel_scales = weight.basis.channel_scales.bfloat16()
            self.add_tensor(f"{name}.channel_scales", channel_scales)
            self.module_bytes[name] += channel_scales.nbytes
        rotation = weight.basis.rotation
        self.add_tensor(f"rotation.{width}.permutation", rotation.permutation.int())
        self.add_tensor(f"rotation.{width}.signs", rotation.signs.to(torch.int8))
        self.add_tensor(f"rotation.{width}.block", torch.tensor(rotation.block, dtype=torch.int32))
        if weight.codebook is None or weight.codebook is COARSE_CODEBOOK:
            return
        if isinstance(weight.codebook, Trellis):
            entries = torch.tensor(weight.codebook.entries, dtype=torch.int8)
            self.add_tensor(f"{_encoding_of(weight)}.entries", entries)
        elif weight.codebook.bits == 5:
            self.add_tensor(f"codebook.{width}.magnitudes", weight.codebook.centroids[16:])
        else:
            self.add_tensor(f"codebook.{width}.centroids", weight.codebook.centroids)
            self.add_tensor(f"codebook.{width}.boundaries", weight.codebook.boundaries)

    def _add_to(self, shard: _Shard, name: str, tensor: Tensor) -> None:
        if shard.nbytes + tensor.nbytes > _SHARD_BYTES:
            self._flush(shard)
        shard.tensors[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        shard.nbytes += tensor.nbytes

    def _flush(self, shard: _Shard) -> None:
        if not shard.tensors:
            return
        self._shard_counts[shard.series] += 1
        path = self._folder / f"{shard.series}-{self._shard_counts[shard.series]:05d}.safetensors"
        shard.save(shard.tensors, path)
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            path.chmod(self._file_mode)
        shard.tensors = {}
        shard.nbytes = 0


def _encoding_of(weight: Weight) -> Encoding:
    """The name that a manifest has for a quantized weight's codes."""
    if weight.codebook is None:
        return Encoding.INT8_GROUPS if weight.grouped else Encoding.INT8
    if weight.is_mxfp4:
        return Encoding.MXFP4
    if weight.codebook is COARSE_CODEBOOK:
        return Encoding.CENTERED4
    if isinstance(weight.codebook, Trellis):
        return Encoding(f"trellis{weight.codebook.bits}")
    return Encoding(f"codebook{weight.codebook.bits}")


def _save_aligned(tiles: dict[str, Tensor], path: Path) -> None:
    """Saves int32 tensors as [tiles, words], each beginning on a cache line. The library would align them to 8 bytes."""
    tiles = {name: tensor.flatten(1) for name, tensor in tiles.items()}
    entries = {}
    offset = 0
    for name, tensor in tiles.items():
        entries[name] = {"dtype": "I32", "shape": list(tensor.shape), "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-(8 + len(header)) % _CACHE_LINE_BYTES)
    path.touch(0o600)
    # Linux caches a file in huge pages only where one write covers them, and decoding then reads those very pages.
    pending = bytearray(len(header).to_bytes(8, "little") + header)
    with path.open("wb") as file:
        for piece in (piece for tensor in tiles.values() for piece in tensor.flatten().split(_WORDS_IN_A_WRITE)):
            pending += piece.numpy().data
            whole_pages = len(pending) - len(pending) % _HUGE_PAGE_BYTES
            file.write(pending[:whole_pages])
            del pending[:whole_pages]
        file.write(pending)
