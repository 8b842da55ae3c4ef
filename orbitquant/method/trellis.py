"""Trellis codes, in which a weight's level depends on its own nibble and on an earlier one.

    level[k] = table[nibble[k]] + nibble[k - 8]

So every nibble also shifts the grid on which the weight eight columns later lies. A search that looks ahead can use
that freedom, and leaves less squared error than the best codebook of the same size. This is trellis-coded quantization
(Marcellin and Fischer, 1990), in a form that costs a kernel one addition for each vector of weights.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitquant.method.packing import look_up

LAG = 8  # Columns. It is one 32-bit word of nibbles, so the earlier nibble has the same place in the previous word.
_LARGEST_NIBBLE = 15


@dataclass(frozen=True, eq=False)
class Trellis:
    """A trellis code of 4 or 3 bits. At 3 bits only even nibbles are used, and their lowest bit is not stored."""

    entries: tuple[int, ...]  # For each nibble that is used, in their order.
    deviation: float = 1.0  # That of the Gaussian weights which the entries suit best. Only rounding needs it.

    level_scale = 1.0  # A row's scale applies to the levels directly.

    @property
    def bits(self) -> int:
        return len(self.entries).bit_length() - 1

    @property
    def nibbles(self) -> range:
        """The nibbles that are used."""
        return range(0, 16, 16 // len(self.entries))

    @property
    def table(self) -> tuple[int, ...]:
        """An entry for each of the 16 nibbles."""
        return tuple(self.entries[nibble // self.nibbles.step] for nibble in range(16))

    @property
    def suits_the_kernels(self) -> bool:
        """Whether the levels lie around 0 and within 127 of each other, which the kernels' sums rely on."""
        least = min(self.entries)
        most = max(self.entries) + _LARGEST_NIBBLE
        return least <= 0 <= most <= least + 127

    def levels(self, codes: Tensor) -> Tensor:
        """The int8 levels of whole rows of nibbles [N, K]. A nibble before a row's first counts as 0."""
        if self.bits == 3:
            codes = codes & 0b1110
        table = torch.tensor(self.table, dtype=torch.int8)
        earlier = pad(codes, (LAG, 0))[:, :-LAG]
        return look_up(table, codes) + earlier.to(torch.int8)

    def decode(self, codes: Tensor) -> Tensor:
        """The same levels as float32."""
        return self.levels(codes).float()


# Annealing found these entries for Gaussian weights, with the search of csrc/trellis_search.h. Their levels span at
# most 100, as a codebook's small levels do.
TRELLISES = {
    4: Trellis((20, 1, -14, -30, 9, -51, -6, -21, 34, 14, -2, -17, -36, 5, -10, -25), deviation=16.0),
    3: Trellis((-13, 3, -24, -5, 10, -9, -18, -1), deviation=9.2),
}
