"""The torch reference of the search for trellis codes. csrc/trellis_search.h explains the algorithm."""

import torch
from torch import Tensor

from orbitquant.method.trellis import LAG, Trellis

_SUBSETS = 4
_SUBSET_SIZE = 4
_DECISION_DELAY = 16


def subsets_of(trellis: Trellis) -> Tensor:
    """The nibbles of each subset, int32 [4, 4], in ascending order of their entries. At 3 bits each stands twice."""
    ascending = torch.tensor(sorted(trellis.nibbles, key=trellis.table.__getitem__), dtype=torch.int32)
    subsets = ascending.view(-1, _SUBSETS).T
    return subsets.repeat_interleave(_SUBSET_SIZE // subsets.shape[1], dim=1).contiguous()


def chain_order(columns: int) -> Tensor:
    """The order in which a group's columns are searched.

    The columns LAG apart form a chain, in which each one's nibble shifts the next. The chains are searched in turn.
    """
    return (torch.arange(columns) % LAG).argsort(stable=True)


def search_group(weights: Tensor, group: Tensor, factor: Tensor, trellis: Trellis, codes: Tensor) -> Tensor:
    """Finds the codes of the columns in `group`, and returns each row's loss.

    `weights` [group size, N] are in the order of `group`. `codes` [K, N] must hold those of the earlier groups.
    """
    size, rows = weights.shape
    columns = group.tolist()
    paths = _Paths(trellis, weights)
    errors = torch.zeros_like(weights)
    for step in range(size + _DECISION_DELAY):
        nibbles, error = paths.decide()
        decided = step - _DECISION_DELAY
        if decided >= 0:
            codes[columns[decided]] = nibbles
            errors[decided] = error
        if step >= size:
            continue

        column = columns[step]
        if column >= columns[0] + LAG:
            shifts = paths.nibbles[:, 1]
        elif column >= LAG:
            shifts = codes[column - LAG]
        else:
            shifts = codes.new_zeros(rows)
        carried = factor[step, :step] @ errors[:step]  # The errors of undecided steps are still 0 here.
        undecided = min(step, _DECISION_DELAY - 1)
        own = factor[step, step - undecided : step].flip(0) @ paths.errors[:, 1 : 1 + undecided]
        paths.extend(weights[step] - shifts, carried + own, factor[step, step])
    return paths.losses.amin(dim=0)


class _Paths:
    """The four paths of every row. Each holds its undecided steps, the latest first."""

    def __init__(self, trellis: Trellis, weights: Tensor) -> None:
        rows = weights.shape[1]
        self._subsets = subsets_of(trellis).to(weights.device).long()
        self._table = weights.new_tensor(trellis.table)
        entries = self._table[self._subsets]
        self._boundaries = (entries[:, :-1] + entries[:, 1:]) / 2
        self.losses = weights.new_zeros(_SUBSETS, rows)
        self.errors = weights.new_zeros(_SUBSETS, _DECISION_DELAY, rows)
        self.nibbles = torch.zeros_like(self.errors, dtype=torch.uint8)

    def decide(self) -> tuple[Tensor, Tensor]:
        """Returns the best path's oldest nibble and error [N], and gives up the paths that have another."""
        best = self.losses.argmin(dim=0, keepdim=True)
        nibble = self.nibbles[:, -1].gather(0, best)[0]
        error = self.errors[:, -1].gather(0, best)[0]
        self.losses.masked_fill_(self.nibbles[:, -1] != nibble, torch.inf)
        self.nibbles = self.nibbles.roll(1, dims=1)
        self.errors = self.errors.roll(1, dims=1)
        return nibble, error

    def extend(self, shifted: Tensor, passed_on: Tensor, pivot: Tensor) -> None:
        """Takes the best continuation into each subset. `shifted` is the weight less each path's shift."""
        targets = shifted + passed_on / pivot  # [path, N]
        for_each_subset = targets.flatten().expand(_SUBSETS, -1).contiguous()
        places = torch.searchsorted(self._boundaries, for_each_subset)
        nibbles = self._subsets.gather(1, places).view(_SUBSETS, *targets.shape)  # [subset, path, N]
        entries = self._table[nibbles]
        self.losses, parents = (self.losses + ((targets - entries) * pivot).square()).min(dim=1)

        parents = parents[:, None]
        self.nibbles = self.nibbles.gather(0, parents.expand_as(self.nibbles))
        self.errors = self.errors.gather(0, parents.expand_as(self.errors))
        self.nibbles[:, :1] = nibbles.gather(1, parents)
        self.errors[:, :1] = (shifted - entries).gather(1, parents)
