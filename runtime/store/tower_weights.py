"""The tensors of a vision tower and its projector. None is read or checked until an image needs it."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from orbitquant.formats.checkpoint import Checkpoint
from orbitquant.formats.checkpoint_writer import CheckpointWriter
from orbitquant.formats.checksums import has_sha256
from orbitquant.formats.lora import Adapter, MergedCheckpoint
from orbitquant.formats.manifest import DamagedCheckpoint, way_out_of_damage
from orbitquant.formats.tensor_files import TensorFiles
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.multimodal import VISION_TENSORS, common_spelling
from orbitquant.runtime.store.cache_layout import is_own_copy

# The type that a tensor gets, by the one that it is stored in. Any other, such as an index's, stays as it is.
_KEPT_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.bfloat16,
    "F8_E5M2": torch.bfloat16,
}
_WIDEST_TYPE = torch.int64


class TowerWeights:
    """A tower's tensors within a checkpoint. They have the same bits in a source as in a folder that is made from it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Raises InputError if an FP8 tensor lacks its scales."""
        self.checkpoint = checkpoint
        files = checkpoint.files
        own_names = sorted(name for name in files.names if re.fullmatch(VISION_TENSORS, name))
        self._checkpoint_names = {name.removeprefix("model."): name for name in own_names}
        self._shapes = {name: files.header(name).shape for name in own_names}

    @property
    def names(self) -> list[str]:
        return list(self._checkpoint_names)

    @property
    def nbytes(self) -> int:
        types = {name: self._kept_type(name) or _WIDEST_TYPE for name in self._shapes}
        return sum(math.prod(shape) * types[name].itemsize for name, shape in self._shapes.items())

    def read(self, name: str) -> Tensor:
        checkpoint_name = self._checkpoint_names[name]
        tensor = self.checkpoint.tensor(checkpoint_name)
        return tensor.to(self._kept_type(checkpoint_name) or tensor.dtype)

    def write(self, writer: CheckpointWriter) -> None:
        for name in self.names:
            writer.add_tower_tensor(name, self.read(name))

    def with_adapter(self, folder: Path, architecture: Architecture) -> "TowerWeights":
        """The tower with what the adapter in a folder has for it merged in. Raises InputError if that cannot be."""
        by_spelling = {common_spelling(name): name for name in self._shapes}

        def checkpoint_name(name: str) -> str:
            name = architecture.canonical_name(name)
            return by_spelling.get(common_spelling(name), name)

        adapter = tower_adapter(folder, checkpoint_name)
        merged = MergedCheckpoint(self.checkpoint, adapter, tied_to=None)
        merged.check([], self._shapes)
        return TowerWeights(merged)

    def _kept_type(self, checkpoint_name: str) -> torch.dtype | None:
        return _KEPT_TYPES.get(self.checkpoint.files.location(checkpoint_name).stored_header.dtype)


def tower_adapter(folder: Path, rename: Callable[[str], str]) -> Adapter:
    """What the adapter in a folder has for a vision tower."""
    return Adapter(folder, rename, ignored=f"(?!{VISION_TENSORS}).*")


class TowerShards(Checkpoint):
    """The tower's shards in a quantized folder. Each is checked before the first of its tensors is read.

    They are opened at once, so the model can still see after its folder has been removed or replaced.
    """

    def __init__(self, folder: Path, digests: Mapping[str, str]) -> None:
        super().__init__(TensorFiles([folder / name for name in digests]))
        self._unchecked = dict(digests)
        self._way_out = way_out_of_damage(is_cached=is_own_copy(folder))

    def tensor(self, name: str) -> Tensor:
        file = self.files.location(name).file
        expected = self._unchecked.get(file.path.name)
        if expected is not None and not has_sha256(file.lasting_path, expected):
            raise DamagedCheckpoint(f"{file.path} does not match its SHA-256. {self._way_out}")
        self._unchecked.pop(file.path.name, None)
        return super().tensor(name)
