"""The states of a model's recurrent layers, for the sequences that are running."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.kernels.recurrent import STATE_ROWS
from orbitquant.runtime.engine.sequence import PagedSequence
from orbitquant.runtime.network.mixers import RecurrentMixer

_SET_ASIDE = MAX_DECODE_ROWS  # The spare state of a step's first row, which follows no other and so never uses it.


class RecurrentStates:
    """A table with a state for each sequence, and then a spare state for each row of a step.

    A state cannot be rewound. So a row that follows another of its sequence, as a draft token's does, writes to its
    spare state, and the host takes that over once the token has been accepted.
    """

    def __init__(self, mixers: Sequence[RecurrentMixer], device: torch.device) -> None:
        sizes = [mixer.state_size for mixer in mixers]
        self.table = torch.empty(STATE_ROWS, sum(sizes), device=device)
        self.of_mixer = dict(zip(mixers, self.table.split(sizes, dim=1), strict=True))

    def take_row(self, sequence: PagedSequence, row: int) -> None:
        """Makes the state after a row of the latest step the sequence's. The row must have followed another."""
        self.table[sequence.index] = self.table[MAX_DECODE_ROWS + row]

    def copy_to_host(self, sequence: PagedSequence) -> Tensor | None:
        """A copy of a sequence's state in the host's memory, or None if there is no room for one."""
        state = self.table[sequence.index]
        try:
            # A GPU copies several times as fast into pinned memory, and torch reuses such buffers.
            copy = torch.empty_like(state, device="cpu", pin_memory=state.is_cuda)
        except RuntimeError:  # The host's allocators have no error class of their own.
            return None
        return copy.copy_(state)

    def copy_from_host(self, sequence: PagedSequence, state: Tensor) -> None:
        self.table[sequence.index].copy_(state)

    def set_aside(self, sequence: PagedSequence) -> None:
        """Keeps a copy of a sequence's state for `bring_back`. There is room for one such copy."""
        self.table[_SET_ASIDE] = self.table[sequence.index]

    def bring_back(self, sequence: PagedSequence) -> None:
        self.table[sequence.index] = self.table[_SET_ASIDE]
