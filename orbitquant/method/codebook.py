"""Lloyd-Max codebooks for one coordinate of a random unit vector, and their INT8 surrogates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orbitquant.method.packing import look_up

Doubles = NDArray[np.float64]

# CPUs without VNNI multiply levels up to this size much faster; see csrc/cpu/operands.h.
_LARGEST_SMALL_LEVEL = 50


@dataclass(frozen=True, eq=False)
class Codebook:
    """The values that codes stand for, and the boundaries at which rounding goes from one to the next."""

    centroids: Tensor  # float32 [2^bits], ascending
    boundaries: Tensor  # float32 [2^bits - 1]

    @classmethod
    def solve(cls, width: int, bits: int = 4, version: int = 2) -> "Codebook":
        """Computes the codebook for rows of this width.

        Version 2 is the converged quantizer; version 1 is what early checkpoints were made with.
        """
        solvers = {1: _grid_centroids, 2: _converged_centroids}
        return cls.of(solvers[version](width, 1 << bits))

    @classmethod
    def of(cls, centroids: Doubles) -> "Codebook":
        """The codebook that rounds to the nearest of these ascending centroids."""
        return cls(torch.from_numpy(centroids).float(), torch.from_numpy(_midpoints(centroids)).float())

    @classmethod
    def symmetric(cls, magnitudes: Tensor) -> "Codebook":
        """The codebook whose centroids are these ascending magnitudes and their negatives."""
        return cls.of(torch.cat([-magnitudes.flip(0), magnitudes]).double().numpy())

    def on_small_levels(self, width: int) -> "Codebook":
        """Moves the centroids to small whole multiples of one step, so that the surrogate is exact.

        The step is the one with the least squared error on rows of this width.
        """
        centroids = self.centroids.double().numpy()
        steps = centroids.max() / _LARGEST_SMALL_LEVEL * np.linspace(1, 1.5, 201)[:, None]
        values = np.linspace(0, min(1.0, 6 / width**0.5), 2048, endpoint=False)
        masses = _density(values, width)

        def distortion(moved: Doubles) -> float:
            rounded = moved[np.searchsorted(_midpoints(moved), values)]
            return float((masses * (values - rounded) ** 2).sum())

        candidates = np.rint(centroids / steps) * steps
        return self.of(min(candidates, key=distortion))

    @property
    def bits(self) -> int:
        return len(self.centroids).bit_length() - 1

    def encode(self, values: Tensor) -> Tensor:
        """Each value's code as uint8, which is the number of boundaries strictly below it."""
        return torch.bucketize(values.contiguous(), self.boundaries.to(values.device), out_int32=True).to(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        """Each code's centroid, as float32."""
        return look_up(self.centroids, codes)

    def levels(self, codes: Tensor) -> Tensor:
        """Each code's INT8 surrogate."""
        surrogates, _ = self.surrogate
        return look_up(surrogates, codes)

    @property
    def level_scale(self) -> float:
        """What a surrogate is multiplied by to give its centroid."""
        _, scale = self.surrogate
        return scale

    @property
    def table(self) -> tuple[int, ...]:
        """The surrogates that a kernel looks nibbles up in. At 5 bits they are the positive ones."""
        surrogates, _ = self.surrogate
        return tuple(surrogates[-16:].tolist())

    @cached_property
    def surrogate(self) -> tuple[Tensor, float]:
        """INT8 levels and the scale by which they come closest to the centroids."""
        centroids = self.centroids.double().numpy()
        peak = float(np.abs(centroids).max())
        # Centroids that are small multiples of one step have exact levels.
        for largest in range(1, _LARGEST_SMALL_LEVEL + 1):
            multiples = centroids * largest / peak
            if np.abs(multiples - np.rint(multiples)).max() < 1e-4:
                return torch.from_numpy(np.rint(multiples)).to(torch.int8), peak / largest
        # For any others, the step with the least squared error is searched for.
        steps = peak / 127 * (0.5 + 0.0005 * np.arange(3001))[:, None]
        levels = np.clip(np.rint(centroids / steps), -127, 127)
        best = ((steps * levels - centroids) ** 2).mean(axis=1).argmin()
        return torch.from_numpy(levels[best]).to(torch.int8), float(steps[best, 0])


def _midpoints(centroids: Doubles) -> Doubles:
    return (centroids[:-1] + centroids[1:]) / 2


def _density(t: Doubles, width: int) -> Doubles:
    """The unnormalized density of one coordinate of a random unit vector: (1 - t^2)^((width - 3) / 2)."""
    density: Doubles = np.exp((width - 3) / 2 * np.log1p(-t * t))
    return density


def _converged_centroids(width: int, count: int) -> Doubles:
    """Solves centroid = mean of its cell by Newton's method, since Lloyd's iteration needs minutes at 8 bits."""
    limit = min(1.0, 12 / width**0.5)  # Twelve standard deviations leave no mass that float64 could hold.
    nodes, node_weights = np.polynomial.legendre.leggauss(96)

    # An optimal quantizer's points have about the density's cube root as their own density.
    grid = np.linspace(0, limit, 4096, endpoint=False)
    spread = np.cumsum(np.cbrt(_density(grid, width)))
    positive = np.interp((np.arange(count // 2) + 0.5) / (count // 2), spread / spread[-1], grid)
    for _ in range(50):
        inner = _midpoints(positive)
        left = np.append(0.0, inner)[:, None]
        right = np.append(inner, limit)[:, None]

        # The mass and the mean of each cell, by Gauss-Legendre quadrature.
        points = (left + right) / 2 + (right - left) / 2 * nodes
        masses = _density(points, width) * node_weights * (right - left) / 2
        mass = masses.sum(axis=1)
        means = (masses * points).sum(axis=1) / mass

        # A cell's mean moves with its two boundaries, each of which lies halfway between two centroids.
        half_density = _density(inner, width) / 2
        by_right = half_density * (inner - means[:-1]) / mass[:-1]
        by_left = half_density * (means[1:] - inner) / mass[1:]
        diagonal = np.append(by_right, 0) + np.append(0, by_left)
        jacobian = np.diag(diagonal) + np.diag(by_right, 1) + np.diag(by_left, -1)
        step = np.linalg.solve(np.eye(len(positive)) - jacobian, means - positive)
        positive = positive + step
        if np.abs(step).max() < 1e-13:
            break
    return np.concatenate([-positive[::-1], positive])


def _grid_centroids(width: int, count: int) -> Doubles:
    """The centroids of version 1, from at most 80 Lloyd steps on a grid.

    The steps do not converge, so any change to this procedure changes the result.
    """
    grid = np.linspace(-1 + 1e-6, 1 - 1e-6, 20001)
    grid[len(grid) // 2] = -1e-18  # The middle point belongs to the lower cell alone.
    masses = _density(grid, width)
    masses /= masses.sum()
    centroids = grid[np.searchsorted(np.cumsum(masses), (np.arange(count) + 0.5) / count)]
    for _ in range(80):
        edges = np.concatenate([[-1.0], _midpoints(centroids), [1.0]])
        starts = np.searchsorted(grid, edges[:-1])
        stops = np.searchsorted(grid, edges[1:], side="right")
        means = _midpoints(edges)
        for cell, span in enumerate(map(slice, starts, stops)):
            mass = masses[span].sum()
            if mass > 0:
                means[cell] = (masses[span] * grid[span]).sum() / mass
        previous = centroids
        centroids = (means - means[::-1]) / 2  # This keeps them symmetric.
        if np.abs(centroids - previous).max() < 1e-10:
            break
    return centroids
