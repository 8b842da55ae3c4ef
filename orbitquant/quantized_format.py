"""This runtime's own checkpoint format, which docs/format.md defines."""

import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from orbitquant.checkpoint import ACTIVATIONS, Checkpoint, Linear
from orbitquant.codebook import Codebook
from orbitquant.errors import InputError
from orbitquant.files import read_json, sha256, write_json
from orbitquant.notes import remembered_sha256
from orbitquant.rotation import Rotation
from orbitquant.tensor_files import TensorFiles, files_within
from orbitquant.weights import GROUP_COLUMNS, Basis, Weight

FORMAT_VERSION = 2  # It only adds to version 1, so one reader serves both.
MANIFEST = "orbitquant-runtime.json"
STORED_RECIPES = ("w4a8", "w4a4", "w8")
_SHARD_BYTES = 512 << 20


class DamagedCheckpoint(InputError):
    """A file is not what the manifest says it is."""


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    if (version := manifest.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{folder} has format version {version!r}, and this release reads versions up to {FORMAT_VERSION}. "
            "Upgrade orbitquant-runtime."
        )
    files, recipe = manifest.get("files"), manifest.get("recipe")
    has_weights = isinstance(files, dict) and any(name.endswith(".safetensors") for name in files)
    if not has_weights or recipe not in STORED_RECIPES or not isinstance(manifest.get("source"), dict):
        raise DamagedCheckpoint(f"{folder / MANIFEST} lacks its source, recipe or files. Quantize the model again.")
    return manifest


class QuantizedCheckpoint(Checkpoint):
    def __init__(self, folder: Path, rename: Callable[[str], str] = str) -> None:
        self.manifest = read_manifest(folder)
        listed = self.manifest["files"]
        paths = dict(zip(listed, files_within(folder, listed), strict=True))
        weights = [path for path in paths.values() if path.suffix == ".safetensors"]
        for name, path in paths.items():
            if not path.is_file() or (path in weights and remembered_sha256(path) != listed[name]):
                raise DamagedCheckpoint(f"{path} is missing or does not match its SHA-256. Copy or quantize it again.")
        if changed := [name for name, path in paths.items() if remembered_sha256(path) != listed[name]]:
            warnings.warn(f"in {folder}, {' and '.join(changed)} changed after quantizing.", stacklevel=1)
        super().__init__(TensorFiles(weights, rename))
        self.recipe = self.manifest["recipe"]
        self.activations = ACTIVATIONS[self.recipe]
        self._bases: dict[tuple[int, bytes], Basis] = {}
        self._rotations: dict[int, Rotation] = {}

    def is_quantized(self, linear: Linear) -> bool:
        return f"{linear.name}.codes" in self.files

    def require(self, linear: Linear) -> list[str]:
        if not self.is_quantized(linear):
            return super().require(linear)
        files, name, rows, width = self.files, linear.name, linear.outputs, linear.inputs
        names = [
            files.require(f"rotation.{width}.permutation", (width,), ("I32",)),
            files.require(f"rotation.{width}.signs", (width,), ("I8",)),
            files.require(f"rotation.{width}.block", (), ("I32",)),
        ]
        if f"{name}.channel_scales" in files:
            names.append(files.require(f"{name}.channel_scales", (width,)))
        if self._code_bits(linear) == 5:
            return [
                *names,
                f"{name}.codes",
                files.require(f"{name}.scales", (rows,)),
                files.require(f"codebook.{width}.magnitudes", (16,), ("F32",)),
            ]
        if self._code_bits(linear) == 4:
            return [
                *names,
                files.require(f"{name}.codes", (rows, (width + 1) // 2), ("U8",)),
                files.require(f"{name}.scales", (rows,)),
                files.require(f"codebook.{width}.centroids", (16,), ("F32",)),
                files.require(f"codebook.{width}.boundaries", (15,), ("F32",)),
            ]
        if len(files.header(f"{name}.scales")[1]) == 2:
            names.append(files.require(f"{name}.scales", (rows, -(-width // GROUP_COLUMNS)), ("BF16",)))
        else:
            names.append(files.require(f"{name}.scales", (rows,)))
        return [*names, files.require(f"{name}.codes", (rows, width), ("I8",))]

    def weight(self, linear: Linear) -> Weight:
        if not self.is_quantized(linear):
            return super().weight(linear)
        codes, width = self.files.mapped(f"{linear.name}.codes"), linear.inputs
        codebook = self.codebook(width, bits) if (bits := self._code_bits(linear)) < 8 else None
        return Weight(codes, width, self.files[f"{linear.name}.scales"], codebook, self._basis(linear))

    def _code_bits(self, linear: Linear) -> int:
        dtype, shape = self.files.header(f"{linear.name}.codes")
        with_signs = linear.outputs, (linear.inputs + 1) // 2 + (linear.inputs + 7) // 8
        return 8 if dtype != "U8" else 5 if tuple(shape) == with_signs else 4

    def _basis(self, linear: Linear) -> Basis:
        """A module's basis. Modules with equal bases get the same object, so that they share a prepared input."""
        name, width = f"{linear.name}.channel_scales", linear.inputs
        scales = self.files[name].float() if name in self.files else None
        key = (width, b"" if scales is None else scales.numpy().tobytes())
        if key not in self._bases:
            self._bases[key] = Basis(self._rotation(width), scales)
        return self._bases[key]

    def _rotation(self, width: int) -> Rotation:
        if width not in self._rotations:
            order, signs, block = (self.files[f"rotation.{width}.{part}"] for part in ("permutation", "signs", "block"))
            size, is_permutation = int(block), torch.equal(order.sort().values, torch.arange(width))
            if not is_permutation or size < 1 or size.bit_count() != 1 or width % size:
                raise DamagedCheckpoint(f"the stored rotation of width {width} is invalid. Quantize the model again.")
            self._rotations[width] = Rotation(order.long(), signs.float(), size)
        return self._rotations[width]

    def _find_codebook(self, width: int, bits: int) -> Codebook:
        if bits == 5:
            codebook = Codebook.symmetric(self.files[f"codebook.{width}.magnitudes"])
            if not (codebook.centroids.isfinite().all() and codebook.surrogate[0][16:].min() > 0):
                raise DamagedCheckpoint(f"the stored codebook of width {width} is invalid. Quantize the model again.")
            return codebook
        if bits != 4 or f"codebook.{width}.centroids" not in self.files:
            return super()._find_codebook(width, bits)
        return Codebook(*(self.files[f"codebook.{width}.{part}"] for part in ("centroids", "boundaries")))


class CheckpointWriter:
    """Writes shards as they fill, so a model never has to be in memory whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._shards = 0
        self.sizes: dict[str, int] = {}  # Bytes of each tensor written.

    def add_tensor(self, name: str, tensor: Tensor) -> None:
        if name in self.sizes:  # Modules share rotations and codebooks, so those are added repeatedly.
            return
        if self._pending and self._pending_bytes + tensor.nbytes > _SHARD_BYTES:
            self._flush()
        self._pending[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        self._pending_bytes += tensor.nbytes
        self.sizes[name] = tensor.nbytes

    def add_weight(self, linear: Linear, weight: Weight) -> None:
        name, width = linear.name, linear.inputs
        if weight.scales is None or weight.basis is None:
            self.add_tensor(f"{name}.weight", weight.data.T if linear.transposed else weight.data)
            return
        self.add_tensor(f"{name}.codes", weight.data)
        self.add_tensor(f"{name}.scales", weight.scales)
        if weight.basis.channel_scales is not None:
            self.add_tensor(f"{name}.channel_scales", weight.basis.channel_scales.bfloat16())
        rotation = weight.basis.rotation
        self.add_tensor(f"rotation.{width}.permutation", rotation.permutation.int())
        self.add_tensor(f"rotation.{width}.signs", rotation.signs.to(torch.int8))
        self.add_tensor(f"rotation.{width}.block", torch.tensor(rotation.block, dtype=torch.int32))
        if weight.codebook and weight.codebook.bits == 5:
            self.add_tensor(f"codebook.{width}.magnitudes", weight.codebook.centroids[16:])
        elif weight.codebook:
            self.add_tensor(f"codebook.{width}.centroids", weight.codebook.centroids)
            self.add_tensor(f"codebook.{width}.boundaries", weight.codebook.boundaries)

    def finish(self, **description: object) -> None:
        """Writes the last shard and the manifest, which lists every file that is in the folder by now."""
        self._flush()
        paths = sorted(path for path in self._folder.rglob("*") if path.is_file())
        files = {path.relative_to(self._folder).as_posix(): sha256(path) for path in paths}
        write_json(self._folder / MANIFEST, {"format_version": FORMAT_VERSION, **description, "files": files})

    def _flush(self) -> None:
        self._shards += 1
        path = self._folder / f"weights-{self._shards:05d}.safetensors"
        save_file(self._pending, path)
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            path.chmod(self._folder.stat().st_mode & 0o666)  # safetensors ignores the umask.
        self._pending, self._pending_bytes = {}, 0
