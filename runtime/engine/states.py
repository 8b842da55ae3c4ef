"""The states of a model's recurrent layers, and of its draft head, for the sequences that are running."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from orbitquant.kernels.graph import upload
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.kernels.recurrent import STATE_ROWS, States
from orbitquant.runtime.engine.sequence import PagedSequence

_SET_ASIDE = MAX_DECODE_ROWS  # The spare state of a step's first row, which follows no other and so never uses it.
STORED_STATES = MAX_DECODE_ROWS + 1  # One for each sequence, and the one that is set aside.


class StateOwner(Protocol):
    """A part of a network that remembers so many floats for each sequence."""

    state_size: int


class RecurrentStates:
    """A table with a state for each sequence.

    A state cannot be rewound. So a row that follows another of its sequence, as a draft token's does, writes to a spare
    state, which it borrows from a sequence that is not open. Once the token has been accepted, the two states change
    places, which copies neither.
    """

    def __init__(self, owners: Sequence[StateOwner], device: torch.device) -> None:
        sizes = [owner.state_size for owner in owners]
        self.table = torch.empty(STORED_STATES, sum(sizes), device=device)
        self._parts = dict(zip(owners, self.table.split(sizes, dim=1), strict=True))
        self._places = np.arange(STATE_ROWS, dtype=np.int32) % STORED_STATES  # The table's row for each state.
        self._lenders: dict[int, int] = {}  # For each row of the step that has a spare state, the sequence's index.
        self._places_on_device = torch.tensor(self._places, device=device)

    def for_rows(self, owner: StateOwner, rows: Tensor, *, is_prompt: bool) -> States:
        """An owner's states, as the ops over these rows take them."""
        return States(rows, self._parts[owner], is_prompt, self._places_on_device)

    def of_sequence(self, sequence: PagedSequence, owner: StateOwner | None = None) -> Tensor:
        """A view of a sequence's state, or of one owner's part of it. It is valid until the next step."""
        table = self.table if owner is None else self._parts[owner]
        return table[int(self._places[sequence.index])]

    def lend(self, lenders: dict[int, int]) -> None:
        """Gives some rows of the next step their spare states. `lenders` has a free sequence's index for each."""
        self._lenders = lenders
        for row, index in lenders.items():
            self._places[MAX_DECODE_ROWS + row] = self._places[index]
        upload(self._places_on_device, self._places)

    def take_row(self, sequence: PagedSequence, row: int) -> None:
        """Makes the state after a row of the latest step the sequence's. The row must have followed another."""
        self._exchange(sequence.index, self._lenders[row])

    def copy_to_host(self, sequence: PagedSequence) -> Tensor | None:
        """A copy of a sequence's state in the host's memory, or None if there is no room for one."""
        state = self.of_sequence(sequence)
        try:
            # A GPU copies several times as fast into pinned memory, and torch reuses such buffers.
            copy = torch.empty_like(state, device="cpu", pin_memory=state.is_cuda)
        except RuntimeError:  # The host's allocators have no error class of their own.
            return None
        return copy.copy_(state)

    def copy_from_host(self, sequence: PagedSequence, state: Tensor) -> None:
        self.of_sequence(sequence).copy_(state)

    def set_aside(self, sequence: PagedSequence) -> None:
        """Keeps a copy of a sequence's state for `bring_back`. There is room for one such copy."""
        self.table[int(self._places[_SET_ASIDE])] = self.of_sequence(sequence)

    def bring_back(self, sequence: PagedSequence) -> None:
        self._exchange(sequence.index, _SET_ASIDE)

    def _exchange(self, first: int, second: int) -> None:
        self._places[[first, second]] = self._places[[second, first]]
        upload(self._places_on_device, self._places)
