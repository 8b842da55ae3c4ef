"""Reads this runtime's own checkpoints, which docs/format.md defines."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.files import MANIFEST
from orbitquant.formats.checkpoint import ACTIVATIONS, Checkpoint, Linear, Stack
from orbitquant.formats.layouts import CPU_LAYOUT, TILE_ROWS
from orbitquant.formats.manifest import DamagedCheckpoint, check_files, is_tower_shard, is_weight_file, read_manifest
from orbitquant.formats.tensor_files import TensorFiles
from orbitquant.formats.tiling import tile_words, untile_codes
from orbitquant.method.codebook import Codebook
from orbitquant.method.rotation import Rotation
from orbitquant.method.rounding import COARSE_CODEBOOK
from orbitquant.method.trellis import Trellis
from orbitquant.method.weights import GROUP_COLUMNS, Basis, Encoding, Weight


class QuantizedCheckpoint(Checkpoint, ABC):
    """What all format versions share: scales, rotations and codebooks. They differ in how they store codes."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self.manifest = manifest
        self.changed_companions = check_files(folder, manifest["files"])
        # A subfolder's weights belong to a module of sentence-transformers.
        shards = [folder / name for name in manifest["files"] if is_weight_file(name) and "/" not in name]
        super().__init__(TensorFiles([path for path in shards if not is_tower_shard(path.name)]))
        # The SHA-256 that each of the vision tower's shards must have, by its name.
        self.tower_digests = {name: digest for name, digest in manifest["files"].items() if is_tower_shard(name)}
        self.recipe = manifest["recipe"]
        self.activations = ACTIVATIONS[self.recipe]
        self._bases: dict[tuple[int, bytes], Basis] = {}
        self._rotations: dict[int, Rotation] = {}
        self._trellises: dict[Encoding, Trellis] = {}

    @abstractmethod
    def _encoding(self, linear: Linear) -> Encoding: ...

    @abstractmethod
    def _require_codes(self, linear: Linear) -> list[str]:
        """Checks the tensors that hold a quantized module's codes, and returns their names."""

    @abstractmethod
    def _codes(self, linear: Linear) -> Tensor:
        """A quantized module's codes, row by row."""

    def require(self, linear: Linear) -> list[str]:
        if not self.is_quantized(linear):
            return super().require(linear)
        files = self.files
        width = linear.inputs
        encoding = self._encoding(linear)
        if encoding is Encoding.MXFP4:
            exponents = files.require(f"{linear.name}.scales", (linear.outputs, width // GROUP_COLUMNS), ("U8",))
            return [*self._require_codes(linear), exponents]
        names = [
            *self._require_codes(linear),
            files.require(f"rotation.{width}.permutation", (width,), ("I32",)),
            files.require(f"rotation.{width}.signs", (width,), ("I8",)),
            files.require(f"rotation.{width}.block", (), ("I32",)),
        ]
        if f"{linear.name}.channel_scales" in files:
            names.append(files.require(f"{linear.name}.channel_scales", (width,)))
        if encoding is Encoding.INT8_GROUPS:
            groups = math.ceil(width / GROUP_COLUMNS)
            names.append(files.require(f"{linear.name}.scales", (linear.outputs, groups), ("BF16",)))
        else:
            names.append(files.require(f"{linear.name}.scales", (linear.outputs,)))
        if encoding is Encoding.CODEBOOK5:
            names.append(files.require(f"codebook.{width}.magnitudes", (16,), ("F32",)))
        if encoding is Encoding.CODEBOOK4:
            names.append(files.require(f"codebook.{width}.centroids", (16,), ("F32",)))
            names.append(files.require(f"codebook.{width}.boundaries", (15,), ("F32",)))
        if encoding in (Encoding.TRELLIS3, Encoding.TRELLIS4):
            names.append(files.require(f"{encoding}.entries", (1 << encoding.bits,), ("I8",)))
        if encoding is Encoding.CENTERED4:
            names.append(files.require(f"{linear.name}.mean_row", (width,), ("F32",)))
        return names

    def weight(self, linear: Linear) -> Weight:
        if not self.is_quantized(linear):
            return super().weight(linear)
        return self._weight_with(linear, self._codes(linear))

    def _weight_with(self, linear: Linear, codes: Tensor) -> Weight:
        codebook: Codebook | Trellis | None = None
        match self._encoding(linear):
            case Encoding.MXFP4:
                return Weight.mxfp4(codes, self.files[f"{linear.name}.scales"])
            case Encoding.TRELLIS3 | Encoding.TRELLIS4 as encoding:
                codebook = self._trellis(encoding)
            case Encoding.CODEBOOK4:
                codebook = self.codebook(linear.inputs, 4)
            case Encoding.CODEBOOK5:
                codebook = self.codebook(linear.inputs, 5)
            case Encoding.CENTERED4:
                codebook = COARSE_CODEBOOK
        scales = self.files[f"{linear.name}.scales"]
        grouped = self._encoding(linear) is Encoding.INT8_GROUPS
        return Weight(codes, linear.inputs, scales, codebook, self._basis(linear), grouped)

    def _basis(self, linear: Linear) -> Basis:
        """A module's basis. Modules with equal bases get the same object, so that they share a prepared input."""
        name = f"{linear.name}.channel_scales"
        width = linear.inputs
        scales = self.files[name].float() if name in self.files else None
        key = (width, b"" if scales is None else scales.numpy().tobytes())
        if key not in self._bases:
            self._bases[key] = Basis(self._rotation(width), scales)
        return self._bases[key]

    def _rotation(self, width: int) -> Rotation:
        if width not in self._rotations:
            order = self.files[f"rotation.{width}.permutation"]
            signs = self.files[f"rotation.{width}.signs"]
            size = int(self.files[f"rotation.{width}.block"])
            is_permutation = torch.equal(order.sort().values, torch.arange(width))
            if not is_permutation or size < 1 or size.bit_count() != 1 or width % size:
                raise DamagedCheckpoint(f"the stored rotation of width {width} is invalid. Quantize the model again.")
            self._rotations[width] = Rotation(order.long(), signs.float(), size)
        return self._rotations[width]

    def _trellis(self, encoding: Encoding) -> Trellis:
        if encoding not in self._trellises:
            trellis = Trellis(tuple(self.files[f"{encoding}.entries"].tolist()))
            if not trellis.suits_the_kernels:
                raise DamagedCheckpoint(f"the stored table of {encoding} is invalid. Quantize the model again.")
            self._trellises[encoding] = trellis
        return self._trellises[encoding]

    def _find_codebook(self, width: int, bits: int) -> Codebook:
        if bits == 5:
            codebook = Codebook.symmetric(self.files[f"codebook.{width}.magnitudes"])
            if not (codebook.centroids.isfinite().all() and codebook.surrogate[0][16:].min() > 0):
                raise DamagedCheckpoint(f"the stored codebook of width {width} is invalid. Quantize the model again.")
            return codebook
        if bits != 4 or f"codebook.{width}.centroids" not in self.files:
            return super()._find_codebook(width, bits)
        return Codebook(self.files[f"codebook.{width}.centroids"], self.files[f"codebook.{width}.boundaries"])


class RowMajorCheckpoint(QuantizedCheckpoint):
    """Format versions 1 and 2, in which each module has a tensor of codes whose type and shape imply the encoding."""

    def is_quantized(self, linear: Linear) -> bool:
        return f"{linear.name}.codes" in self.files

    def _encoding(self, linear: Linear) -> Encoding:
        dtype, shape = self.files.header(f"{linear.name}.codes")
        if dtype == "U8":
            has_signs = shape == (linear.outputs, Encoding.CODEBOOK5.row_bytes(linear.inputs))
            return Encoding.CODEBOOK5 if has_signs else Encoding.CODEBOOK4
        scales_shape = self.files.header(f"{linear.name}.scales").shape
        return Encoding.INT8_GROUPS if len(scales_shape) == 2 else Encoding.INT8

    def _require_codes(self, linear: Linear) -> list[str]:
        encoding = self._encoding(linear)
        shape = (linear.outputs, encoding.row_bytes(linear.inputs))
        return [self.files.require(f"{linear.name}.codes", shape, ("I8" if encoding.bits == 8 else "U8",))]

    def _codes(self, linear: Linear) -> Tensor:
        return self.files.mapped(f"{linear.name}.codes")


@dataclass(frozen=True)
class _StoredStack:
    """A stack as the manifest lists it."""

    name: str
    encoding: Encoding
    first_rows: dict[str, int]  # Where each module begins among the modules' concatenated rows, in their order.
    module_rows: int  # The number of those rows.


class TiledCheckpoint(QuantizedCheckpoint):
    """Format version 3, in which the modules that run as one matrix are stored as the CPU kernels read it."""

    def __init__(self, folder: Path, manifest: dict[str, Any], *, runs_in_place: bool) -> None:
        super().__init__(folder, manifest)
        self.runs_in_place = runs_in_place
        self._stacks: dict[str, _StoredStack] = {}  # By module.
        for name, entry in manifest["stacks"].items():
            stored = _read_stack(name, entry, folder)
            self._stacks |= dict.fromkeys(stored.first_rows, stored)

    def is_quantized(self, linear: Linear) -> bool:
        return linear.name in self._stacks

    def outline(self, linear: Linear) -> Weight:
        if not self.is_quantized(linear):
            return self.weight(linear)
        dtype = torch.int8 if self._encoding(linear).bits == 8 else torch.uint8
        return self._weight_with(linear, torch.empty(linear.outputs, 0, dtype=dtype))

    def tiles(self, stack: Stack) -> Tensor | None:
        stored = self._stacks.get(stack.name)
        if stored is None or list(stored.first_rows) != [linear.name for linear in stack.linears]:
            return None
        if not torch.equal(self._row_order(stored), stack.row_indices()):
            return None
        if self.runs_in_place:
            return self.files.words_in_place(f"{stored.name}.tiles")
        return self.files.mapped(f"{stored.name}.tiles")

    def _encoding(self, linear: Linear) -> Encoding:
        return self._stacks[linear.name].encoding

    def _require_codes(self, linear: Linear) -> list[str]:
        stored = self._stacks[linear.name]
        names = []
        rows = stored.module_rows
        if f"{stored.name}.rows" in self.files:
            rows = self.files.header(f"{stored.name}.rows").shape[0]
            names.append(self.files.require(f"{stored.name}.rows", (rows,), ("I32",)))
        shape = (math.ceil(rows / TILE_ROWS), tile_words(stored.encoding.bits, linear.inputs))
        return [*names, self.files.require(f"{stored.name}.tiles", shape, ("I32",))]

    def _codes(self, linear: Linear) -> Tensor:
        stored = self._stacks[linear.name]
        order = self._row_order(stored)
        # The inverse of that order tells in which stored row each of the module's rows lies.
        places = torch.empty(stored.module_rows, dtype=torch.int64)
        places[order] = torch.arange(len(order))
        places = places.narrow(0, stored.first_rows[linear.name], linear.outputs)

        # Only the module's own tiles are converted, since a stack can hold hundreds of experts.
        first_tile = int(places.min()) // TILE_ROWS
        last_tile = int(places.max()) // TILE_ROWS
        tiles = self.files.mapped(f"{stored.name}.tiles")[first_tile : last_tile + 1]
        codes = untile_codes(tiles, CPU_LAYOUT, stored.encoding.bits, linear.inputs)
        return codes[places - first_tile * TILE_ROWS]

    def _row_order(self, stored: _StoredStack) -> Tensor:
        """Each stored row's index among the modules' concatenated rows."""
        if f"{stored.name}.rows" in self.files:
            return self.files[f"{stored.name}.rows"].long()
        return torch.arange(stored.module_rows)


def _read_stack(name: str, entry: dict[str, Any], folder: Path) -> _StoredStack:
    if entry["encoding"] not in list(Encoding):
        raise InputError(
            f"{folder / MANIFEST} has the encoding {entry['encoding']!r}, which this release does not read. "
            "Upgrade orbitquant-runtime."
        )
    first_rows = {}
    rows = 0
    for module in entry["modules"]:
        first_rows[module["name"]] = rows
        rows += module["rows"]
    return _StoredStack(name, Encoding(entry["encoding"]), first_rows, rows)


def open_quantized(folder: Path, *, runs_in_place: bool = False) -> QuantizedCheckpoint:
    """Opens a folder of any format version, and checks all its files.

    Set `runs_in_place` only for a folder whose files are never written to again.
    """
    manifest = read_manifest(folder)
    if manifest["format_version"] < 3:
        return RowMajorCheckpoint(folder, manifest)
    return TiledCheckpoint(folder, manifest, runs_in_place=runs_in_place)
