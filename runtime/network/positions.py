"""The tables that have a row for each position."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from orbitquant.kernels.kv_append import Rope
from orbitquant.runtime.families.layer_specs import RopeSpec
from orbitquant.runtime.support.locks import fork_safe_lock

_POSITIONS_AT_ONCE = 4096  # This bounds the float64 temporaries.
_FILL_LOCK = fork_safe_lock()  # Several schedulers may share a network.

ComputeRows = Callable[[np.ndarray], np.ndarray]  # From whole positions to their float32 rows.


class PositionTables:
    """The tables that have a row for each position. Layers with the same settings share them.

    A table never moves, so recorded steps may hold its address. Its functions are computed in float64 and rounded to
    float32, so that a row depends neither on the CPU's instruction set nor on which rows were filled with it.
    """

    def __init__(self, positions: int, device: torch.device, *, on_demand: bool = False) -> None:
        """With `on_demand`, a row is valid only once `fill` has reached it. Until then it takes no memory on a CPU."""
        self.positions = positions
        self._device = device
        self._filled = 0 if on_demand else positions
        self._tables: list[tuple[Tensor, ComputeRows]] = []
        self._ropes: dict[RopeSpec, Rope] = {}
        self._query_scales: dict[tuple[float, int], Tensor] = {}

    def rope(self, spec: RopeSpec) -> Rope:
        """RoPE's cosines and sines. LongRoPE's second table follows the first, from the row `positions` on."""
        if spec not in self._ropes:
            variants = [each for each in (spec.frequencies, spec.long_frequencies) if each is not None]
            table = torch.empty(len(variants) * self.positions, 2 * len(spec.frequencies), device=self._device)
            for part, frequencies in zip(table.split(self.positions), variants, strict=True):
                self._add(part, partial(_rope_rows, frequencies.float().numpy(), spec.amplitude))
            self._ropes[spec] = Rope(table)
        return self._ropes[spec]

    def query_scales(self, growth: float, period: int) -> Tensor:
        """The factor 1 + growth * ln(1 + position // period) for each position."""
        if (growth, period) not in self._query_scales:
            table = torch.empty(self.positions, device=self._device)
            self._add(table, partial(_query_scale_rows, growth, period))
            self._query_scales[growth, period] = table
        return self._query_scales[growth, period]

    def fill(self, end: int) -> None:
        """Makes every table valid for the positions before `end`."""
        with _FILL_LOCK:
            positions = range(self._filled, min(end, self.positions))
            for table, compute in self._tables:
                _write_rows(table, compute, positions)
            self._filled += len(positions)

    def _add(self, table: Tensor, compute: ComputeRows) -> None:
        _write_rows(table, compute, range(self._filled))
        self._tables.append((table, compute))


def _write_rows(table: Tensor, compute: ComputeRows, positions: range) -> None:
    for begin in positions[::_POSITIONS_AT_ONCE]:
        end = min(begin + _POSITIONS_AT_ONCE, positions.stop)
        table[begin:end].copy_(torch.from_numpy(compute(np.arange(begin, end))))


def _rope_rows(frequencies: np.ndarray, amplitude: float, positions: np.ndarray) -> np.ndarray:
    # The angle is a float32 product, because that is what the models were trained with.
    angles = (positions.astype(np.float32)[:, None] * frequencies).astype(np.float64)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32) * np.float32(amplitude)


def _query_scale_rows(growth: float, period: int, positions: np.ndarray) -> np.ndarray:
    logarithms = np.log1p((positions // period).astype(np.float64))
    scales: np.ndarray = (1 + growth * logarithms).astype(np.float32)
    return scales
