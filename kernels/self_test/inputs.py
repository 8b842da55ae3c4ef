"""What the checks share: random inputs, the torch ops that they are held to, and the comparison."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from orbitquant.kernels.backend import Backend, TorchBackend
from orbitquant.kernels.cache import PAGE_POSITIONS, Cache, count_pages
from orbitquant.kernels.kv_append import Rope
from orbitquant.kernels.matrix import Format, Matrix
from orbitquant.kernels.op import ROW, absmax_int8
from orbitquant.kernels.rms_quant import Activations
from orbitquant.method.codebook import Codebook
from orbitquant.method.trellis import TRELLISES
from orbitquant.method.weights import GROUP_COLUMNS, Weight

TOLERANCE = 0.05  # Relative L2 error. One INT8 level that rounds the other way spreads through the later layers.
WIDTH = 256
ORACLE = TorchBackend(torch.device("cpu"), torch.float64)


def differing(results: dict[str, Tensor], references: dict[str, Tensor]) -> str:
    """The names of the results that are not within the tolerance, or for integers not equal. Empty if none is."""
    return " and ".join(name for name, expected in references.items() if not _agrees(results[name].cpu(), expected))


def _agrees(result: Tensor, expected: Tensor) -> bool:
    if expected.is_floating_point():
        return bool((result - expected).norm() < TOLERANCE * expected.norm())
    return torch.equal(result, expected)


class Inputs:
    """Makes random inputs that are the same for every back end."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.device = backend.device
        self.generator = torch.Generator().manual_seed(0)

    def matrix(self, format: Format, rows: int, columns: int) -> Matrix:
        """A random matrix whose rows have a norm near one half."""
        levels = torch.randint(-127, 128, (rows, columns), dtype=torch.int8, generator=self.generator)
        scales = torch.full((rows, columns // GROUP_COLUMNS), columns**-0.5 / 150)
        match format:
            case Format.CODEBOOK4 | Format.CODEBOOK5:
                codes = levels.view(torch.uint8)[:, : columns * format.bits // 8]  # Any bytes are valid codes.
                weight = Weight(codes, columns, torch.full((rows,), 0.4), Codebook.solve(columns, format.bits))
            case Format.TRELLIS4 | Format.TRELLIS3:
                trellis = TRELLISES[format.bits]
                codes = levels.view(torch.uint8)[:, : columns // 2]
                weight = Weight(codes, columns, torch.full((rows,), 0.4 * columns**-0.5 / trellis.deviation), trellis)
            case Format.MXFP4:
                typical = 127 + round(math.log2(columns**-0.5 / 6))
                exponents = torch.randint(typical - 1, typical + 2, scales.shape, generator=self.generator)
                weight = Weight.mxfp4(levels.view(torch.uint8)[:, : columns // 2], exponents.byte())
            case Format.INT8:
                weight = Weight(levels, columns, scales[:, 0])
            case Format.INT8_GROUPS:
                weight = Weight(levels, columns, scales.bfloat16(), grouped=True)
            case Format.BF16:
                weight = Weight.dense((levels * scales[:, :1]).bfloat16())
        return self.backend.matrix(weight)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal values, on the back end's device."""
        return torch.randn(shape, generator=self.generator).to(self.device)

    def int8_rows(self, count: int, format: Format = Format.INT8) -> Activations:
        """The quantized input [count, WIDTH] of a product with weights of this format."""
        values, scales = absmax_int8(torch.randn(count, WIDTH, generator=self.generator))
        group_scales = self.normal(count, WIDTH // GROUP_COLUMNS).abs() if format is Format.MXFP4 else None
        return Activations(values.to(self.device), scales.to(self.device), WIDTH, group_scales)

    def prompt_rows(self, first_position: int, count: int) -> Tensor:
        """ROW records for consecutive positions of sequence 0."""
        records = ROW.zeros(count)
        records["position"] = range(first_position, first_position + count)
        records["active"] = 1
        return ROW.tensor(records).to(self.device)

    def paged_cache(self, dtype: torch.dtype, sequences: int, heads: int, positions: int, head_size: int) -> Cache:
        """A full cache, whose pages lie in reverse order."""
        pages = sequences * count_pages(positions)
        table = torch.arange(pages, dtype=torch.int32, device=self.device).flip(0).view(sequences, -1)
        keys, values = self.normal(2, pages, heads, PAGE_POSITIONS, head_size)
        return replace(Cache.holding(keys, values, dtype), page_table=table)

    def rope(self, positions: int, head_size: int) -> Rope:
        """A table of random angles for all of a head's elements."""
        angles = self.normal(positions, head_size // 2)
        return Rope(torch.cat([angles.cos(), angles.sin()], dim=1))
