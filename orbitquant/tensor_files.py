"""The safetensors files of a folder as one collection. Nothing else is ever opened for weights."""

from collections.abc import Callable, Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.files import read_json

FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_INDEX = "model.safetensors.index.json"


def transformers_files(folder: Path) -> list[Path]:
    """The weight files of a folder as Transformers saves it."""
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if not (folder / _INDEX).is_file():
        raise InputError(
            f"{folder} has neither model.safetensors nor {_INDEX}. Other formats are not read; save it as safetensors."
        )
    shards = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{folder / _INDEX} has no weight_map. Download the model again.")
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
        self._locations: dict[str, tuple[safe_open, str]] = {}
        for path in paths:
            if not path.is_file():
                raise InputError(f"the weight file {path} is missing. Download or copy the model again.")
            try:
                file = safe_open(path, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise InputError(f"the weight file {path} is damaged ({error}). Download or copy it again.") from None
            for stored_name in file.keys():  # noqa: SIM118 - it is not a dict
                if (name := rename(stored_name)) in self._locations:
                    raise InputError(f"{path} holds {name} a second time. Remove the file that does not belong.")
                self._locations[name] = (file, stored_name)

    @property
    def names(self) -> set[str]:
        return set(self._locations)

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def header(self, name: str) -> tuple[str, tuple[int, ...]]:
        """A tensor's safetensors type and shape, without reading its data."""
        if name not in self:
            raise InputError(f"{self.paths[0].parent} lacks the tensor {name}. The checkpoint is incomplete.")
        file, stored_name = self._locations[name]
        piece = file.get_slice(stored_name)
        return piece.get_dtype(), tuple(piece.get_shape())

    def require(self, name: str, shape: tuple[int, ...], types: tuple[str, ...] = FLOAT_TYPES) -> str:
        found_type, found_shape = self.header(name)
        if found_type not in types or found_shape != shape:
            raise InputError(
                f"the tensor {name} is {found_type} {list(found_shape)}, but the config needs "
                f"{' or '.join(types)} {list(shape)}. Use an unquantized or OrbitQuant checkpoint with its own config."
            )
        return name

    def __getitem__(self, name: str) -> Tensor:
        file, stored_name = self._locations[name]
        tensor: Tensor = file.get_tensor(stored_name)
        return tensor
