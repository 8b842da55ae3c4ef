"""The rows of an n-gram table, as a source stores them and as docs/format.md defines them. They stay on disk."""

import hashlib
import json
import math
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.formats.disk_rows import DiskRows
from orbitquant.formats.manifest import DamagedCheckpoint, way_out_of_damage
from orbitquant.formats.tensor_files import FLOAT_TYPES, TensorFiles

_PIECE_WEIGHTS = 1 << 20
_FP8_TYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_ELEMENT_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | dict.fromkeys(_FP8_TYPES, "u1")
_WORD_BYTES = 4
_LARGEST_CODE = 127
_LEAST_SCALE = torch.finfo(torch.float32).tiny


class NgramRows(ABC):
    """A table [rows, columns], of which only the rows that are asked for are read."""

    def __init__(self, rows: int, columns: int, stored: DiskRows, tensor_names: list[str]) -> None:
        self.rows = rows
        self.columns = columns
        self.tensor_names = tensor_names  # Of all the tensors that it is made of.
        self._stored = stored

    def lookup(self, numbers: np.ndarray) -> np.ndarray:
        """The rows with some numbers, as float32 [numbers, columns]. Any thread may call it."""
        distinct, places = np.unique(numbers, return_inverse=True)
        values: np.ndarray = self._decode(self._stored.scattered(distinct), distinct)[places]
        return values

    def pieces(self) -> Iterator[Tensor]:
        """The whole table from top to bottom, as float32 matrices of a few megabytes."""
        piece_rows = math.ceil(_PIECE_WEIGHTS / self.columns)
        for begin in range(0, self.rows, piece_rows):
            numbers = np.arange(begin, min(begin + piece_rows, self.rows))
            yield torch.from_numpy(self._decode(self._stored.consecutive(numbers), numbers))

    @abstractmethod
    def _decode(self, stored: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """The values of the stored rows, uint8 [numbers, row bytes]. Raises InputError if one is damaged."""


class _SourceRows(NgramRows):
    """Floats in one tensor or in numbered shards. FP8 has one scale for the whole table."""

    def __init__(self, files: TensorFiles, module: str, rows: int, columns: int) -> None:
        names = _source_names(files, module)
        parts = [files.location(name) for name in names]
        self._dtype = parts[0].stored_header.dtype
        for name, part in zip(names, parts, strict=True):
            dtype, shape = part.stored_header
            if dtype != self._dtype or dtype not in _ELEMENT_TYPES or shape[1:] != (columns,):
                raise InputError(
                    f"the tensor {name} is {dtype} {list(shape)}, but the config needs rows of {columns} floats, "
                    "of one type in all shards. Use an unquantized or OrbitQuant checkpoint with its own config."
                )
        found_rows = sum(part.stored_header.shape[0] for part in parts)
        if found_rows != rows:
            raise InputError(
                f"the table {module} ends with {names[-1]} after {found_rows} rows, but the config needs {rows}. "
                "Download the model again, and use it with its own config."
            )
        if self._dtype in _FP8_TYPES:
            scale_name = f"{module}.weight_scale"
            names.append(files.require(scale_name, (1,) if files.header(scale_name).shape else (), FLOAT_TYPES))
            unscaled = torch.arange(256, dtype=torch.uint8).view(_FP8_TYPES[self._dtype]).float()
            self._values_of_bytes = (unscaled * files[scale_name].float()).numpy()
        row_bytes = columns * np.dtype(_ELEMENT_TYPES[self._dtype]).itemsize
        super().__init__(rows, columns, DiskRows(parts, row_bytes), names)

    def _decode(self, stored: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        elements = stored.view(_ELEMENT_TYPES[self._dtype])
        values: np.ndarray
        if self._dtype in _FP8_TYPES:
            values = self._values_of_bytes.take(elements)
        elif self._dtype == "BF16":  # It is the upper half of a float32.
            values = np.left_shift(elements, 16, dtype=np.uint32).view(np.float32)
        else:
            values = elements.astype(np.float32)
        is_finite = np.isfinite(values)
        if not is_finite.all():
            part = self._stored.part_of(numbers[is_finite.all(axis=1).argmin()])
            raise InputError(
                f"the tensor {part.stored_name} in {part.file.path} holds a NaN or an infinity. "
                "Download the model again."
            )
        return values


def _source_names(files: TensorFiles, module: str) -> list[str]:
    """The names of a source's tensors that hold a table's rows, in their order."""
    shard = re.compile(rf"{re.escape(module)}\.shard_\d+\.weight")
    count = sum(1 for name in files.names if shard.fullmatch(name))
    return [f"{module}.shard_{index}.weight" for index in range(count)] or [f"{module}.weight"]


class _QuantizedRows(NgramRows):
    """Records of 8-bit codes, a scale and a checksum. No load reads the whole file, so each is checked as it is read."""

    def __init__(self, files: TensorFiles, module: str, rows: int, columns: int, way_out: str) -> None:
        records = files.require(f"{module}.records", (rows, record_bytes(columns)), ("U8",))
        seed = files.require(f"{module}.seed", (), ("I64",))
        self._seed = int(files[seed])
        self._way_out = way_out
        super().__init__(rows, columns, DiskRows([files.location(records)], record_bytes(columns)), [records, seed])

    def _decode(self, stored: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        records = stored.view(_record_type(self.columns))[:, 0]
        is_intact = records["checksum"] == _checksums(records, numbers, self._seed)
        if not is_intact.all():
            number = numbers[is_intact.argmin()]
            path = self._stored.part_of(number).file.path
            raise DamagedCheckpoint(f"row {number} of {path} does not match its checksum. {self._way_out}")
        values: np.ndarray = records["codes"][:, : self.columns] * records["scale"][:, None]
        return values


def open_rows(files: TensorFiles, module: str, rows: int, columns: int, *, is_cached: bool = False) -> NgramRows:
    """Checks the types and shapes of a table's tensors, and reads none of its rows."""
    if f"{module}.seed" not in files:
        return _SourceRows(files, module, rows, columns)
    return _QuantizedRows(files, module, rows, columns, way_out_of_damage(is_cached=is_cached))


def write_rows(source: NgramRows, module: str, path: Path, advance: Callable[[int], object]) -> dict[str, Tensor]:
    """Quantizes a table into a file of its own, a piece at a time. `advance` is told each piece's number of rows.

    Returns the tensors that must be stored among the weights.
    """
    # The checksums depend on the table's beginning, so that another model's table does not pass for this one.
    seed = zlib.crc32(next(source.pieces()).numpy().data)
    shape = [source.rows, record_bytes(source.columns)]
    entry = {"dtype": "U8", "shape": shape, "data_offsets": [0, math.prod(shape)]}
    header = json.dumps({f"{module}.records": entry}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        begin = 0
        for piece in source.pieces():
            records = _quantize(piece)
            records["checksum"] = _checksums(records, np.arange(begin, begin + len(piece)), seed)
            file.write(records.view(np.uint8).data)
            begin += len(piece)
            advance(len(piece))
    return {f"{module}.seed": torch.tensor(seed, dtype=torch.int64)}


def record_bytes(columns: int) -> int:
    """The size of one quantized row."""
    return _record_type(columns).itemsize


@cache
def _record_type(columns: int) -> np.dtype:
    padded_columns = math.ceil(columns / _WORD_BYTES) * _WORD_BYTES
    return np.dtype([("codes", "i1", (padded_columns,)), ("scale", "<f4"), ("checksum", "<u4")])


def _quantize(rows: Tensor) -> np.ndarray:
    """The records of some rows, without their checksums. It overwrites the rows."""
    columns = rows.shape[1]
    scales = (rows.abs().amax(dim=1) / _LARGEST_CODE).clamp_min_(_LEAST_SCALE)
    records = np.zeros(len(rows), _record_type(columns))
    records["codes"][:, :columns] = rows.div_(scales[:, None]).round_().to(torch.int8).numpy()
    records["scale"] = scales.numpy()
    return records


def _checksums(records: np.ndarray, numbers: np.ndarray, seed: int) -> np.ndarray:
    """The upper half of a weighted 64-bit sum. With the row's number in it, a zeroed or misplaced record fails too."""
    words = records.view("<u4").reshape(len(records), -1)
    terms = np.empty((len(records), words.shape[1] + 1), np.uint64)
    terms[:, 0] = seed
    terms[:, 1] = numbers + 1
    terms[:, 2:] = words[:, :-1]
    checksums: np.ndarray = np.einsum("rt,t->r", terms, _factors(terms.shape[1])) >> np.uint64(32)
    return checksums


@cache
def _factors(count: int) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(b"n-grams").digest(8 * count), "<u8")
