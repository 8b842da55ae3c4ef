"""The safetensors files of a folder as one collection. Nothing else is ever opened for weights."""

import os
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.files import read_json

FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"


def transformers_files(names: Collection[str], settings: dict[str, Any], fetch: Callable[[str], Path]) -> list[Path]:
    """The weight files among a folder's `names`, as Transformers picks them. `fetch` gets a file and gives the folder."""
    candidates = [str(own)] if (own := settings.get("transformers_weights")) else [SINGLE_FILE, INDEX]
    name = next((name for name in candidates if name in names and ".safetensors" in name), None)
    if name is None:
        others = sorted(name for name in names if name.endswith(".safetensors"))
        way_out = "Other formats are not read; save it as safetensors."
        if others:
            way_out = f"If {others[0]} is the whole model, rename it; if it is a shard, add the index."
        raise InputError(f"{fetch('config.json')} has no {' and no '.join(candidates)}. {way_out}")
    if not name.endswith(".json"):
        return files_within(fetch("config.json"), [name])
    shards = read_json((folder := fetch(name)) / name).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{folder / name} has no weight_map. Download the model again.")
    return files_within(folder, sorted(set(map(str, shards.values()))))


def files_within(folder: Path, names: Iterable[str]) -> list[Path]:
    """The paths of `names` in a folder. The names come from a model's own files, so any that leads out is refused."""
    for name in (names := list(names)):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"{folder} lists the file {name!r}, which is outside it. Download the model again.")
    return [folder / name for name in names]


class TensorFiles:
    """The tensors of several files, by name. They are read, not mapped, so only those in use count as memory."""

    def __init__(self, paths: list[Path], rename: Callable[[str], str] = str) -> None:
        self.paths = paths
        self._locations: dict[str, tuple[safe_open, str, int]] = {}
        self._parts: dict[str, tuple[int, slice]] = {}  # Where in its stored tensor a matrix lies, if it is a part.
        for path in paths:
            if not path.is_file():
                raise InputError(f"the weight file {path} is missing. Download or copy the model again.")
            try:
                file = safe_open(path, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                if (
                    isinstance(error, SafetensorError)
                    and path.stat().st_size < 1024
                    and _LFS_POINTER in path.read_bytes()
                ):
                    raise InputError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.") from None
                raise InputError(f"the weight file {path} is damaged ({error}). Download or copy it again.") from None
            # Through this, `mapped` finds the same file even after another has taken its name.
            weakref.finalize(self, os.close, descriptor := os.open(path, os.O_RDONLY))
            for stored_name in file.keys():  # noqa: SIM118 - it is not a dict
                if (name := rename(stored_name)) in self._locations:
                    raise InputError(f"{path} holds {name} a second time. Remove the file that does not belong.")
                self._locations[name] = (file, stored_name, descriptor)

    @property
    def names(self) -> set[str]:
        return set(self._locations)

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def rename_if_absent(self, name: str, other_name: str) -> None:
        """If there is no tensor `name`, gives that name to the tensor `other_name`."""
        if name not in self and other_name in self:
            self._locations[name] = self._locations.pop(other_name)

    def split(self, name: str, parts: Sequence[Sequence[str]], shape: tuple[int, int]) -> None:
        """Replaces a stack of matrices by its parts. `parts[i]` names the runs of rows, of this shape, of matrix i."""
        self.require(name, (len(parts), len(parts[0]) * shape[0], shape[1]))
        location = self._locations.pop(name)
        for index, names in enumerate(parts):
            for run, part in enumerate(names):
                if part in self:
                    raise InputError(f"{self.paths[0].parent} holds both {name} and {part}. Remove one of them.")
                self._locations[part] = location
                self._parts[part] = index, slice(run * shape[0], (run + 1) * shape[0])

    def mapped(self, name: str) -> Tensor:
        """A tensor whose bytes are read only if they are used. Its mapping ends with it."""
        _, stored_name, descriptor = self._locations[name]
        tensor: Tensor = safe_open(f"/dev/fd/{descriptor}", "pt").get_tensor(stored_name)
        return tensor[self._parts[name]] if name in self._parts else tensor

    def header(self, name: str) -> tuple[str, tuple[int, ...]]:
        """A tensor's safetensors type and shape, without reading its data."""
        if name not in self:
            raise InputError(f"{self.paths[0].parent} lacks the tensor {name}. The checkpoint is incomplete.")
        file, stored_name, _ = self._locations[name]
        piece = file.get_slice(stored_name)
        shape = tuple(piece.get_shape())
        if part := self._parts.get(name):
            shape = (part[1].stop - part[1].start, shape[-1])
        return piece.get_dtype(), shape

    def require(self, name: str, shape: tuple[int, ...], types: tuple[str, ...] = FLOAT_TYPES) -> str:
        found_type, found_shape = self.header(name)
        if found_type not in types or found_shape != shape:
            raise InputError(
                f"the tensor {name} is {found_type} {list(found_shape)}, but the config needs "
                f"{' or '.join(types)} {list(shape)}. Use an unquantized or OrbitQuant checkpoint with its own config."
            )
        return name

    def __getitem__(self, name: str) -> Tensor:
        if name in self._parts:  # Reading would take in the whole stack.
            return self.mapped(name).clone()
        file, stored_name, _ = self._locations[name]
        tensor: Tensor = file.get_tensor(stored_name)
        return tensor
