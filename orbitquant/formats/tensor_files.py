"""The safetensors files of a folder as one collection. Nothing else is ever opened for weights."""

import contextlib
import json
import math
import mmap
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.files import file_stamp, read_json

FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_TORCH_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "U8": torch.uint8,
}
_LFS_POINTER = b"version https://git-lfs"
# The files that weights run from in place, by device and inode. A mapping lasts as long as any of its tensors.
_MAPPINGS: "weakref.WeakValueDictionary[tuple[int, int], mmap.mmap]" = weakref.WeakValueDictionary()


def transformers_files(names: Collection[str], settings: dict[str, Any], fetch: Callable[[str], Path]) -> list[Path]:
    """The weight files among a folder's `names`, as Transformers picks them. `fetch` gets a file and gives the folder."""
    configured = settings.get("transformers_weights")
    candidates = [str(configured)] if configured else [SINGLE_FILE, INDEX]
    name = next((name for name in candidates if name in names and ".safetensors" in name), None)
    if name is None:
        others = sorted(name for name in names if name.endswith(".safetensors"))
        way_out = "Other formats are not read; save it as safetensors."
        if others:
            way_out = f"If {others[0]} is the whole model, rename it; if it is a shard, add the index."
        raise InputError(f"{fetch('config.json')} has no {' and no '.join(candidates)}. {way_out}")
    if not name.endswith(".json"):
        return files_within(fetch("config.json"), [name])
    folder = fetch(name)
    shards = read_json(folder / name).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{folder / name} has no weight_map. Download the model again.")
    return files_within(folder, sorted(set(map(str, shards.values()))))


def files_within(folder: Path, names: Iterable[str]) -> list[Path]:
    """The paths of `names` in a folder. The names come from a model's own files, so any that leads out is refused."""
    paths = []
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"{folder} lists the file {name!r}, which is outside it. Download the model again.")
        paths.append(folder / name)
    return paths


def map_file(descriptor: int, offset: int, length: int) -> mmap.mmap:
    """Maps part of a file, in huge pages where the file system has them. Writes to the mapping never reach the file."""
    mapping = mmap.mmap(descriptor, length, access=mmap.ACCESS_COPY, offset=offset)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages, and not in every build.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def mapped_weight_bytes() -> int:
    """The size of the files that weights run from in place. The system reports that memory as available."""
    mappings = (reference() for reference in _MAPPINGS.valuerefs())
    return sum(len(mapping) for mapping in mappings if mapping is not None)


class _OpenFile:
    """A safetensors file. It stays the same one even after it is deleted, or another has taken its name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise InputError(f"the weight file {path} is missing. Download or copy the model again.")
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._opened = os.fstat(self._descriptor)
            self.lasting_path = Path(f"/dev/fd/{self._descriptor}")
            self.reader = safe_open(self.lasting_path, "pt", backend="pread")
        except (SafetensorError, OSError) as error:
            if isinstance(error, SafetensorError) and path.stat().st_size < 1024 and _LFS_POINTER in path.read_bytes():
                raise InputError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.") from None
            raise InputError(f"the weight file {path} is damaged ({error}). Download or copy it again.") from None

    def read(self, name: str) -> Tensor:
        self._check_not_overwritten()
        tensor: Tensor = self.reader.get_tensor(name)
        return tensor

    def read_rows(self, name: str, matrix: int, rows: range) -> Tensor:
        """Reads some rows of one matrix.

        The library would read the whole tensor, or map the whole file, which Linux refuses if it exceeds the memory.
        """
        start = self._start_of(name)
        _, entries = self._header
        entry = entries[name]
        *_, matrix_rows, columns = entry["shape"]
        dtype = _TORCH_TYPES[entry["dtype"]]
        row_bytes = columns * dtype.itemsize
        offset = start + (matrix * matrix_rows + rows.start) * row_bytes
        content = torch.empty(len(rows) * row_bytes, dtype=torch.uint8)
        unread = content.numpy().data
        while unread:
            count = os.preadv(self._descriptor, [unread], offset)
            if count == 0:
                raise self._changed()
            unread = unread[count:]
            offset += count
        return content.view(dtype).view(len(rows), columns)

    def header(self, name: str) -> "TensorHeader":
        stored = self.reader.get_slice(name)
        return TensorHeader(stored.get_dtype(), tuple(stored.get_shape()))

    def mapped(self, name: str) -> Tensor:
        self._check_not_overwritten()
        tensor: Tensor = safe_open(self.lasting_path, "pt").get_tensor(name)
        return tensor

    def request_spans(self, name: str, offsets: Sequence[int], size: int) -> None:
        """Has the system start to read what `read_spans` will ask for."""
        start = self._start_of(name)
        with contextlib.suppress(AttributeError, OSError):  # It is only advice, and macOS lacks it.
            for offset in offsets:
                os.posix_fadvise(self._descriptor, start + offset, size, os.POSIX_FADV_WILLNEED)

    def read_spans(self, name: str, offsets: Sequence[int], size: int) -> list[bytes]:
        """Reads `size` bytes from each of these offsets within a tensor."""
        start = self._start_of(name)
        try:
            spans = [os.pread(self._descriptor, size, start + offset) for offset in offsets]
        except OSError as error:
            raise InputError(f"cannot read {self.path} ({error.strerror}). Check its disk, or copy it again.") from None
        self._check_not_overwritten()
        if sum(map(len, spans)) < size * len(offsets):
            raise self._changed()
        return spans

    def words_in_place(self, name: str) -> Tensor:
        self._check_not_overwritten()
        key = (self._opened.st_dev, self._opened.st_ino)
        mapping = _MAPPINGS.get(key)
        if mapping is None:
            mapping = map_file(self._descriptor, 0, self._opened.st_size)
            _MAPPINGS[key] = mapping
        data_start, entries = self._header
        begin, end = entries[name]["data_offsets"]
        words = torch.frombuffer(mapping, dtype=torch.int32, count=(end - begin) // 4, offset=data_start + begin)
        return words.view(entries[name]["shape"])

    @cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        """Where the data begins, and each tensor's entry. The library has checked them, but does not give offsets."""
        length = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        return 8 + length, json.loads(os.pread(self._descriptor, length, 8))

    def _start_of(self, name: str) -> int:
        """The offset in the file at which a tensor begins."""
        self._check_not_overwritten()
        data_start, entries = self._header
        start: int = data_start + entries[name]["data_offsets"][0]
        return start

    def _check_not_overwritten(self) -> None:
        now = os.fstat(self._descriptor)
        if now.st_size != self._opened.st_size or now.st_mtime_ns != self._opened.st_mtime_ns:
            raise self._changed()

    def _changed(self) -> InputError:
        return InputError(f"{self.path} changed while it was being read. Load the model again once it is saved.")


class TensorHeader(NamedTuple):
    dtype: str  # As safetensors spells it, such as "BF16".
    shape: tuple[int, ...]


class Part(NamedTuple):
    """Some rows of one matrix in a stored tensor [matrices, rows, columns]. A tensor [rows, columns] is matrix 0."""

    matrix: int
    rows: range


class Location(NamedTuple):
    """Where a tensor is stored: whole under some name, or as a part of another."""

    file: _OpenFile
    stored_name: str
    part: Part | None = None
    columns: range | None = None  # If set, the tensor's rows are these columns of the part.

    @property
    def stored_header(self) -> TensorHeader:
        return self.file.header(self.stored_name)

    def read(self) -> Tensor:
        if self.part is None:
            return self.file.read(self.stored_name)
        return self.file.read_rows(self.stored_name, self.part.matrix, self.part.rows)


class TensorFiles:
    """The tensors of several files, by name. They are read when asked for, so only those in use count as memory."""

    def __init__(self, paths: list[Path], rename: Callable[[str], str] = str) -> None:
        self.paths = paths
        self.stamps = {path: file_stamp(path) for path in paths}  # From before anything was read.
        self._locations: dict[str, Location] = {}
        for path in paths:
            file = _OpenFile(path)
            for stored_name in file.reader.keys():  # noqa: SIM118 - it is not a dict
                name = rename(stored_name)
                if name in self._locations:
                    raise InputError(f"{path} holds {name} a second time. Remove the file that does not belong.")
                self._locations[name] = Location(file, stored_name)

    @property
    def names(self) -> set[str]:
        return set(self._locations)

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def rename_if_absent(self, name: str, other_name: str) -> None:
        """If there is no tensor `name`, gives that name to the tensor `other_name`."""
        if name not in self and other_name in self:
            self._locations[name] = self._locations.pop(other_name)

    def split(
        self, name: str, parts: Sequence[Sequence[str]], shape: tuple[int, int], *, transposed: bool, interleaved: bool
    ) -> None:
        """Replaces a stack of matrices by its parts. `parts[i]` names the runs of rows, of this shape, of matrix i.

        `transposed` says that the stack holds each matrix's transpose. With `interleaved`, the parts of such a
        stack take turns among its columns.
        """
        rows, columns = shape
        matrix_shape = (len(parts[0]) * rows, columns)
        self.require(name, (len(parts), *(matrix_shape[::-1] if transposed else matrix_shape)))
        whole = self._locations.pop(name)
        for matrix, part_names in enumerate(parts):
            for run, part_name in enumerate(part_names):
                if part_name in self:
                    folder = self.paths[0].parent
                    raise InputError(f"{folder} holds both {name} and {part_name}. Remove one of them.")
                run_rows = range(run * rows, (run + 1) * rows)
                if interleaved:
                    run_rows = range(run, len(part_names) * rows, len(part_names))
                if transposed:
                    self._locations[part_name] = whole._replace(part=Part(matrix, range(columns)), columns=run_rows)
                else:
                    self._locations[part_name] = whole._replace(part=Part(matrix, run_rows))

    def location(self, name: str) -> Location:
        if name not in self:
            raise InputError(f"{self.paths[0].parent} lacks the tensor {name}. The checkpoint is incomplete.")
        return self._locations[name]

    def mapped(self, name: str) -> Tensor:
        """A tensor that is stored whole, and whose bytes are read only if they are used. Its mapping ends with it."""
        location = self._locations[name]
        return location.file.mapped(location.stored_name)

    def words_in_place(self, name: str) -> Tensor:
        """An int32 tensor that is meant to stay mapped. All such tensors of a file share one mapping."""
        location = self._locations[name]
        return location.file.words_in_place(location.stored_name)

    def header(self, name: str) -> TensorHeader:
        """A tensor's type and shape, without reading its data."""
        location = self.location(name)
        stored = location.stored_header
        if location.part is None:
            return stored
        if location.columns is not None:
            return stored._replace(shape=(len(location.columns), len(location.part.rows)))
        return stored._replace(shape=(len(location.part.rows), stored.shape[-1]))

    def require(self, name: str, shape: tuple[int, ...], types: tuple[str, ...] = FLOAT_TYPES) -> str:
        """Raises InputError unless there is such a tensor, of this shape and one of these types. Returns its name."""
        found_type, found_shape = self.header(name)
        if found_type not in types or found_shape != shape:
            raise InputError(
                f"the tensor {name} is {found_type} {list(found_shape)}, but the config needs "
                f"{' or '.join(types)} {list(shape)}. Use an unquantized or OrbitQuant checkpoint with its own config."
            )
        return name

    def rows(self, name: str, rows: slice) -> Tensor:
        """Reads only these rows of a matrix of floats."""
        location = self._locations[name]
        if location.columns is not None:
            return self[name][rows]
        whole = location.part or Part(0, range(location.stored_header.shape[0]))
        return self._read(location._replace(part=Part(whole.matrix, whole.rows[rows])))

    def item(self, name: str, index: int) -> Tensor:
        """Reads only tensor[index], of a tensor that is stored whole and has at least three axes."""
        location = self._locations[name]
        shape = location.stored_header.shape[1:]
        rows = math.prod(shape[:-1])
        return location._replace(part=Part(0, range(index * rows, (index + 1) * rows))).read().view(shape)

    def __getitem__(self, name: str) -> Tensor:
        location = self._locations[name]
        tensor = self._read(location)
        if location.columns is None:
            return tensor
        return tensor[:, location.columns.start : location.columns.stop : location.columns.step].T.contiguous()

    def _read(self, location: Location) -> Tensor:
        return location.read()
