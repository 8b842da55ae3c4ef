"""Copies of recurrent states, from which later prompts can go on."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from orbitquant.kernels.cache import PAGE_POSITIONS
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.engine.sequence import PagedSequence
from orbitquant.runtime.engine.states import RecurrentStates

_LEAST_SAVING = 16  # Tokens, for which it is worth splitting a prefill.
_INTERVAL_SHARE = 0.02  # Of a sequence's length. A prompt that parts from it between two snapshots loses no more.
# In tokens. These two keep the copying from slowing down short chats, which are quick to compute again.
_LEAST_INTERVAL = 32
_INTERVALS_BEGIN = 1024
_LEAST_PROTECTED = 12  # Enough for the branch points of two conversations and a side request.


class SnapshotKey(NamedTuple):
    """Names the opening of a sequence by all that the state after it depends on."""

    length: int
    digest: bytes  # Of the partition, the RoPE table and the tokens.

    @classmethod
    def of(cls, sequence: PagedSequence, length: int) -> "SnapshotKey":
        return cls(length, sequence.page_key(length // PAGE_POSITIONS, length).digest())

    def is_prefix_of(self, sequence: PagedSequence) -> bool:
        return self.length <= len(sequence.tokens) and self == SnapshotKey.of(sequence, self.length)


@dataclass
class Snapshot:
    """A recurrent state in the host's memory, with what decides how long it is kept."""

    state: Tensor  # It is never written again.
    is_expected: bool = False  # Whether a later prompt is likely to go on from just here.
    is_fork: bool = False  # Whether two conversations were seen to part here.
    # How the next turn of the conversation that last wanted it will begin. That turn supersedes it.
    next_turn: SnapshotKey | None = None


@dataclass
class _Plan:
    """Where the snapshots of one running sequence are taken."""

    lengths: list[int]  # At which its prefill stops for one.
    fork_length: int | None
    latest_length: int  # Of its latest snapshot, or of the one that it started from.
    within_reply: list[SnapshotKey] = field(default_factory=list)  # In order.

    @property
    def next_interval_end(self) -> int:
        # A step with draft tokens may go some positions past the interval's end.
        interval = int(_INTERVAL_SHARE * self.latest_length) - MAX_DECODE_ROWS
        return max(self.latest_length + max(interval, _LEAST_INTERVAL), _INTERVALS_BEGIN)


class StateSnapshots:
    """Takes and finds the snapshots of a model's recurrent state, which cannot be rewound.

    Later prompts are expected to go on from a sequence's branch points and from its end, and the latest snapshots of
    such places are protected from eviction. Others are taken at intervals, for what cannot be foreseen, such as a reply
    that comes back in other tokens than it was drawn in.
    """

    def __init__(self, states: RecurrentStates, most: int) -> None:
        self._states = states
        self._most = most
        self._most_protected = max(most // 2, _LEAST_PROTECTED)
        self.saved: OrderedDict[SnapshotKey, Snapshot] = OrderedDict()  # The least recently used first.
        self._plans: dict[PagedSequence, _Plan] = {}
        self._taken_of: dict[PagedSequence, list[SnapshotKey]] = defaultdict(list)

    def longest_prefix(self, sequence: PagedSequence, most: int) -> int:
        """The length of the longest snapshot that a sequence can start from, within its first `most` tokens."""
        return max((key.length for key in self._prefixes_of(sequence, most)), default=0)

    def restore(self, sequence: PagedSequence, length: int) -> None:
        """Gives a sequence the state after its first `length` tokens. At length 0 any state counts as zero."""
        if length:
            self._states.copy_from_host(sequence, self.saved[SnapshotKey.of(sequence, length)].state)

    def plan(self, sequence: PagedSequence, restored_length: int, common_length: int) -> None:
        """Chooses where a sequence's prefill stops for snapshots. An earlier prompt agreed up to `common_length`."""
        is_next_turn = self._supersede_earlier_turn(sequence)
        self._keep_passed_branch_points(sequence, restored_length)

        wanted = list(sequence.branch_points)
        fork_length = None
        if not is_next_turn and common_length < max(wanted, default=0):  # Two prompts part here, so a third may.
            fork_length = common_length
            wanted.append(fork_length)
        lengths: list[int] = []
        previous = restored_length
        for length in sorted(wanted):
            if length >= previous + _LEAST_SAVING:
                lengths.append(length)
                previous = length
        self._plans[sequence] = _Plan(lengths, fork_length, restored_length)

    def planned_lengths(self, sequence: PagedSequence) -> list[int]:
        plan = self._plans.get(sequence)
        return plan.lengths if plan else []

    def cancel_plan(self, sequence: PagedSequence) -> None:
        self._plans.pop(sequence, None)

    def is_due(self, sequence: PagedSequence) -> bool:
        """Whether a sequence has reached a planned length, or the end of an interval."""
        plan = self._plans.get(sequence)
        if plan is None:
            return False
        return sequence.length in plan.lengths or sequence.length >= plan.next_interval_end

    def save_if_due(self, sequence: PagedSequence) -> None:
        """Takes a snapshot at a sequence's length, if one is due. None of its steps may be in flight."""
        if not self.is_due(sequence):
            return
        plan = self._plans[sequence]
        length = sequence.length
        plan.latest_length = length
        key = self._take(sequence, length, is_expected=length in plan.lengths)
        if key and length == plan.fork_length:
            self.saved[key].is_fork = True
        if key and length > len(sequence.prompt):
            plan.within_reply.append(key)

    def save(self, sequence: PagedSequence, length: int) -> None:
        """Takes a snapshot at the end of a sequence, whose state is that after so many of its tokens."""
        self._take(sequence, length, is_expected=True)

    def add(self, key: SnapshotKey, state: Tensor) -> None:
        """Takes in a snapshot that was kept elsewhere, and that a sequence is about to start from."""
        self._make_room(is_expected=True)
        self.saved[key] = Snapshot(state, is_expected=True)

    def expected_of(self, sequence: PagedSequence, most: int) -> list[SnapshotKey]:
        """The snapshots within a sequence's first `most` tokens from which later prompts are likely to go on."""
        return [key for key in self._prefixes_of(sequence, most) if self.saved[key].is_expected]

    def withdraw(self, sequence: PagedSequence) -> None:
        """Drops the snapshots that were taken of a sequence."""
        for key in self._taken_of[sequence]:
            self.saved.pop(key, None)

    def forget(self, sequence: PagedSequence) -> None:
        """Drops the record of a sequence that has ended. Its snapshots stay."""
        self._taken_of.pop(sequence, None)

    def _prefixes_of(self, sequence: PagedSequence, most: int) -> list[SnapshotKey]:
        """The saved openings of a sequence that have up to so many tokens, the shortest first."""
        return sorted(key for key in self.saved if key.length <= most and key.is_prefix_of(sequence))

    def _take(self, sequence: PagedSequence, length: int, *, is_expected: bool) -> SnapshotKey | None:
        """Saves a sequence's state as the one after so many tokens. Returns its key, or None if there is no room."""
        key = SnapshotKey.of(sequence, length)
        if key not in self.saved:
            if not self._make_room(is_expected=is_expected, taker=sequence):
                return None
            state = self._states.copy_to_host(sequence)
            if state is None:
                return None
            self.saved[key] = Snapshot(state)
            self._taken_of[sequence].append(key)
        self._mark_wanted(key, sequence, is_expected=is_expected)
        return key

    # What is kept

    def _mark_wanted(self, key: SnapshotKey, sequence: PagedSequence, *, is_expected: bool) -> None:
        """Makes a snapshot the most recently used, on behalf of a sequence's conversation."""
        snapshot = self.saved[key]
        if is_expected:
            snapshot.is_expected = True
        snapshot.next_turn = SnapshotKey.of(sequence, sequence.prompt.lasting_length)
        self.saved.move_to_end(key)

    def _supersede_earlier_turn(self, sequence: PagedSequence) -> bool:
        """Puts the snapshots of the turn before a sequence's first in line for eviction. False if it has none.

        Otherwise one busy conversation would push out the snapshots of all those that are waiting.
        """
        is_next_turn = False
        for key, snapshot in list(self.saved.items()):
            if snapshot.next_turn and snapshot.next_turn.is_prefix_of(sequence):
                is_next_turn = True
                if not snapshot.is_fork:
                    snapshot.is_expected = False
                    snapshot.next_turn = None
                    self.saved.move_to_end(key, last=False)
        return is_next_turn

    def _keep_passed_branch_points(self, sequence: PagedSequence, restored_length: int) -> None:
        """Protects the snapshots in a sequence's cached part that later prompts will need: the last before each point."""
        passed = self._prefixes_of(sequence, restored_length)
        wanted = {key for key in passed if self.saved[key].is_fork}
        for point in sequence.branch_points:
            before_point = [key for key in passed if key.length <= point]
            if before_point:
                wanted.add(before_point[-1])
        for key in sorted(wanted):
            self._mark_wanted(key, sequence, is_expected=True)

    def _make_room(self, *, is_expected: bool, taker: PagedSequence | None = None) -> bool:
        """Evicts a snapshot if there is no room for a new one. False if all are worth more than that."""
        if len(self.saved) < self._most:
            return True
        expected = [key for key, snapshot in self.saved.items() if snapshot.is_expected]
        protected = set(expected[-self._most_protected :])
        evicted = next((key for key in self.saved if key not in protected), None)
        if evicted is None:
            if not is_expected:
                return False
            evicted = expected[0]
        if taker in self._plans and evicted in self._plans[taker].within_reply:
            evicted = self._least_missed_within_reply(taker)
        del self.saved[evicted]
        return True

    def _least_missed_within_reply(self, sequence: PagedSequence) -> SnapshotKey:
        """The snapshot whose neighbours are closest. Evicting those thins a long reply's snapshots out evenly."""
        plan = self._plans[sequence]
        plan.within_reply = [key for key in plan.within_reply if key in self.saved]
        lengths = [len(sequence.prompt), *(key.length for key in plan.within_reply), sequence.length]
        gaps = {key: lengths[index + 2] - lengths[index] for index, key in enumerate(plan.within_reply)}
        return min(gaps, key=gaps.__getitem__)
