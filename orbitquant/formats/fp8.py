"""Reads a source whose matrices are stored in FP8, as Transformers' `fp8` and compressed-tensors write them.

In both, a weight is its FP8 value times the scale of the block that it lies in.
"""

import math
import re
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.formats.tensor_files import FLOAT_TYPES, Location, Part, TensorFiles, TensorHeader

_FP8_TYPES = ("F8_E4M3", "F8_E5M2")
_EXPONENT_TYPES = ("F8_E8M0", "U8")  # Such a scale is 2 ** (byte - 127).
_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # Whatever its name says, the first is multiplied with too.
# These serve only to round activations and the KV cache to FP8, which is not done here.
_OTHER_SCALE = re.compile(r".*(\.(input|output|q|k|v|kv)_(scale|zero_point)|[._]activation_scale)")
_UNPACKED_FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", None)
_CHUNK_ELEMENTS = 1 << 18


class Block(NamedTuple):
    """The weights that share a scale. None stands for all of a matrix's rows, or all of its columns."""

    rows: int | None
    columns: int | None


_WHOLE_MATRIX = Block(None, None)
_ONE_ROW = Block(1, None)


def scale_blocks(quantization: dict[str, Any]) -> set[Block] | None:
    """The blocks that a quantization_config allows, or None if it describes anything but plain FP8 weights."""
    method = quantization.get("quant_method")
    if method == "fp8" and quantization.get("expert_dtype", "fp8") == "fp8":
        if quantization.get("weight_block_size") is not None:
            return {_block(quantization["weight_block_size"])}
        # Without the key, Transformers assumes blocks of 128, and other programs a scale for each matrix.
        default = set() if "weight_block_size" in quantization else {Block(128, 128)}
        return {_WHOLE_MATRIX, _ONE_ROW, *default}
    if method == "compressed-tensors" and _has_plain_weights(quantization):
        blocks = {_compressed_block(weights) for weights in weight_schemes(quantization)}
        if blocks and None not in blocks:
            return set(filter(None, blocks))
    return None


def weight_schemes(quantization: dict[str, Any]) -> list[dict[str, Any]]:
    """How each group of modules has its weights quantized, in a config of compressed-tensors."""
    groups = quantization.get("config_groups")
    if not isinstance(groups, dict):
        return []
    schemes = (group.get("weights") for group in groups.values() if isinstance(group, dict))
    return [scheme for scheme in schemes if isinstance(scheme, dict)]


def _has_plain_weights(quantization: dict[str, Any]) -> bool:
    """Whether compressed-tensors has neither packed the matrices, nor rotated them, nor stored them sparsely."""
    sparsity = quantization.get("sparsity_config") or {}
    is_dense = isinstance(sparsity, dict) and sparsity.get("format", "dense") == "dense"
    return is_dense and quantization.get("format") in _UNPACKED_FORMATS and not quantization.get("transform_config")


def _compressed_block(weights: dict[str, Any]) -> Block | None:
    """The block of one of compressed-tensors' schemes, or None if that is not plain FP8."""
    is_fp8 = weights.get("type") == "float" and weights.get("num_bits", 8) == 8
    is_reordered = weights.get("actorder") in ("group", "dynamic", True)
    if not is_fp8 or is_reordered or not weights.get("symmetric", True):
        return None
    match weights.get("strategy"):
        case "tensor":
            return _WHOLE_MATRIX
        case "channel":
            return _ONE_ROW
        case "group":
            return _block([1, weights.get("group_size")])
        case "block":
            return _block(weights.get("block_structure"))
    return None


def _block(sizes: object) -> Block:
    match sizes:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return Block(rows, columns)
    raise InputError(f"config.json has FP8 blocks of {sizes!r}, which are not two positive sizes. Replace it.")


class _Grid(NamedTuple):
    """How a stored matrix is cut into blocks. Those at its lower and right edges may be smaller."""

    block_rows: int
    block_columns: int
    run_rows: int  # The blocks begin anew after so many rows, where a stack joins gate and up matrices.

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of a matrix's scales."""
        return rows // self.run_rows * self._blocks_in_a_run, math.ceil(columns / self.block_columns)

    def scale_rows(self, rows: range) -> Tensor:
        """For each of these rows, the row of the scales that it takes."""
        indices = torch.arange(rows.start, rows.stop)
        return indices // self.run_rows * self._blocks_in_a_run + indices % self.run_rows // self.block_rows

    @property
    def _blocks_in_a_run(self) -> int:
        return math.ceil(self.run_rows / self.block_rows)


class Fp8Files(TensorFiles):
    """Tensor files in which each FP8 matrix and its scales appear as one float32 tensor."""

    def __init__(self, paths: list[Path], rename: Callable[[str], str], blocks: Collection[Block]) -> None:
        super().__init__(paths, rename)
        self._blocks = blocks
        self._scales: dict[str, Location] = {}  # By the stored name of their matrix.
        names = {location.stored_name: name for name, location in self._locations.items()}
        fp8_names = [stored for stored, name in names.items() if _is_fp8(self._locations[name])]
        for stored in fp8_names:
            if ".ngram_embedding." in stored:  # ngram_rows.py reads such a table, whose shards share one scale.
                continue
            for suffix in _SCALE_SUFFIXES:
                if stored + suffix in names:
                    self._scales[stored] = self._locations.pop(names[stored + suffix])
                    break
        for name in list(filter(_OTHER_SCALE.fullmatch, self._locations)):
            del self._locations[name]

    def header(self, name: str) -> TensorHeader:
        header = super().header(name)
        if header.dtype not in _FP8_TYPES:
            return header
        self._grid(self._locations[name])  # It refuses missing or misshapen scales.
        return header._replace(dtype="F32")

    def _read(self, location: Location) -> Tensor:
        if not _is_fp8(location):
            return location.read()
        grid = self._grid(location)
        *stacked, rows, columns = location.stored_header.shape
        scales = _scale_values(self._scales[location.stored_name].read()).view(-1, *grid.shape(rows, columns))

        def read(part: Part) -> Tensor:
            codes = location._replace(part=part).read()
            return _dequantize(codes, scales[part.matrix, grid.scale_rows(part.rows)], grid.block_columns)

        if location.part is None and stacked:
            return torch.stack([read(Part(matrix, range(rows))) for matrix in range(len(scales))])
        return read(location.part or Part(0, range(rows)))

    def _grid(self, location: Location) -> _Grid:
        """The blocks of an FP8 tensor: those of the config that explain the shape of its scales."""
        name = location.stored_name
        shape = location.stored_header.shape
        if len(shape) not in (2, 3) or 0 in shape:
            raise InputError(f"the tensor {name} is FP8 {list(shape)}, and only matrices may be. Use another model.")
        if name not in self._scales:
            raise InputError(
                f"{self.paths[0].parent} lacks {' or '.join(name + suffix for suffix in _SCALE_SUFFIXES)}, "
                "the scales of an FP8 tensor. Download the model again."
            )
        scales = self._scales[name]
        found_type, found_shape = scales.stored_header
        *stacked, rows, columns = shape

        needed = set()
        candidates = []
        for runs in (1, 2) if stacked and rows % 2 == 0 else (1,):
            grids = {_grid_of(block, rows // runs, columns) for block in self._blocks}
            needed |= {(*stacked, *grid.shape(rows, columns)) for grid in grids}
            fitting = [grid for grid in grids if _has_shape(found_shape, stacked, grid.shape(rows, columns))]
            if len(fitting) == 1 and found_type in (*FLOAT_TYPES, *_EXPONENT_TYPES):
                candidates += fitting
        if candidates:
            first, last = candidates[0], candidates[-1]
            if first is last or torch.equal(first.scale_rows(range(rows)), last.scale_rows(range(rows))):
                return first
            raise InputError(
                f"the scales of {name} do not tell whether its blocks begin anew at its second half. "
                "Use the 16-bit model."
            )
        raise InputError(
            f"the tensor {scales.stored_name} is {found_type} {list(found_shape)}, but the config needs scales of "
            f"{' or '.join(str(list(each)) for each in sorted(needed))}. Use the checkpoint with its own config."
        )


def _is_fp8(location: Location) -> bool:
    return location.stored_header.dtype in _FP8_TYPES


def _grid_of(block: Block, run_rows: int, columns: int) -> _Grid:
    return _Grid(min(block.rows or run_rows, run_rows), min(block.columns or columns, columns), run_rows)


def _has_shape(found: tuple[int, ...], stacked: list[int], grid_shape: tuple[int, int]) -> bool:
    """Whether scales have this shape. The only scale of a matrix may also be stored with fewer axes."""
    spellings = [grid_shape, (1,), ()] if grid_shape == (1, 1) else [grid_shape]
    return any(found == (*stacked, *spelling) for spelling in spellings)


def _scale_values(stored: Tensor) -> Tensor:
    if stored.dtype == torch.uint8:
        stored = stored.view(torch.float8_e8m0fnu)
    return stored.float()


@cache
def _values_of_bytes(dtype: torch.dtype) -> Tensor:
    """The value of each FP8 byte. Looking it up takes a quarter of the time of torch's conversion on a CPU."""
    return torch.arange(256, dtype=torch.uint8).view(dtype).float()


def _dequantize(codes: Tensor, scales: Tensor, block_columns: int) -> Tensor:
    """The float32 weights of FP8 codes [N, K], given each row's scales [N, ceil(K / block_columns)]."""
    columns = codes.shape[1]
    whole_blocks = columns // block_columns
    edge = whole_blocks * block_columns
    values = _values_of_bytes(codes.dtype)
    weights = torch.empty(codes.shape)
    chunk_rows = max(1, _CHUNK_ELEMENTS // columns)
    for begin in range(0, len(codes), chunk_rows):
        rows = slice(begin, begin + chunk_rows)
        chunk = weights[rows]
        torch.index_select(values, 0, codes[rows].view(torch.uint8).flatten().int(), out=chunk.view(-1))
        chunk[:, :edge].unflatten(1, (whole_blocks, block_columns)).mul_(scales[rows, :whole_blocks, None])
        chunk[:, edge:].mul_(scales[rows, -1:])
    return weights
