"""Shares a device's memory out among all the models that are loaded on it.

Weights are measured, by what they leave free. Everything else is planned from each model's Footprint, and the pools of
pages get what remains.
"""

import weakref
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from orbitquant.kernels.host import available_memory_bytes
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.engine.footprint import Footprint
from orbitquant.runtime.engine.pages import PagePool
from orbitquant.runtime.support.locks import fork_safe_lock

# A margin is never planned. A GPU's is a share of all its memory, for the driver and for gaps between allocations, and
# a CPU's is a share of what is available, for other programs. Both are estimates.
_GPU_MARGIN = 0.02
_CPU_MARGIN = 0.1
# A default max_length leaves two margins, so that it still fits once the kernels and their libraries are loaded.
_MARGINS_AT_LOAD = 2
_LENGTH_STEP = 1024  # Lengths are planned in such steps, and the first step is tried however little is free.


@dataclass(eq=False)
class Account:
    """One model's use of memory. Its cache keeps it up to date."""

    footprint: Footprint
    max_length: int
    pools: Sequence[PagePool]
    requests: int = 0  # That are open.
    claimed_bytes: int = 0  # Of pages that the open requests have claimed, and that the pools do not have yet.
    snapshot_bytes: int = 0
    kept_pages: int = 0  # How many pages of finished requests are worth keeping in each pool.

    def working_bytes(self, length: int) -> int:
        """What it may yet allocate besides pages, with sequences of up to this length."""
        return self.footprint.working_bytes(min(length, self.max_length), self.max_length) - self.snapshot_bytes

    def pages_for(self, pool: PagePool, length: int) -> int:
        """The least size of a pool for one sequence of this length. A pool does not shrink."""
        return max(pool.size, self.footprint.pools[pool.window].pages_for(min(length, self.max_length)))


class Budget:
    """The share of a device that one scheduler has, for its model and any draft model together."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._accounts: list[Account] = []
        self.has_gained_memory = False  # Another thread sets it when it has unloaded a model, or a tower is done.
        # Other models' threads read these two.
        self.is_busy = False
        self.promised_bytes = 0  # What it may yet allocate, and what other models must therefore leave free.
        self._length = 0  # Of the longest sequence for which it has planned.
        with _REGISTRY_LOCK:
            _BUDGETS.add(self)

    def add(self, account: Account) -> None:
        """Takes a model into the plan."""
        self._accounts.append(account)

    def close(self) -> None:
        """Gives up all that it was promised."""
        self._accounts.clear()
        self.update()

    def update(self) -> None:
        """Lets other models see a change of the accounts."""
        self.is_busy = any(account.requests for account in self._accounts)
        self.promised_bytes = sum(each.working_bytes(self._length) + each.claimed_bytes for each in self._accounts)

    def has_room_for_steps(self, account: Account, step_bytes: int) -> bool:
        """Whether a model's recorded steps may take so much: as planned, or else out of what nobody was promised."""
        planned = account.footprint.steps_bytes(min(self._length, account.max_length), account.max_length)
        if self.device.type != "cuda" or step_bytes <= planned:
            return True
        # What torch holds in reserve does not count here, since that includes the graphs' own temporaries.
        free, _ = torch.cuda.mem_get_info(self.device)
        return bool(free >= self.promised_bytes + step_bytes)

    def has_room_for(self, length: int) -> bool:
        """Whether a sequence of this length fits in the memory that is free now. Any thread may ask."""
        return self._needed_bytes(length) <= self._spare_bytes()

    def fit_pools(self) -> None:
        """Sets the pools' limits by the memory that is free now.

        Each pool gets room for one sequence that is as long as possible. What is left is then shared out evenly.
        Open requests rely on the present limits, so those are then only raised, and only if memory has been gained.
        """
        if self.is_busy and not self.has_gained_memory:
            return
        self.has_gained_memory = False
        spare = self._spare_bytes()
        length = _longest(self._needed_bytes, spare, max(account.max_length for account in self._accounts))
        if self.is_busy and length < self._length:
            return
        self._length = length
        left = max(0, spare - self._needed_bytes(length))
        # A sliding window can use only a little, so it goes first and leaves more to the rest.
        pools = sorted(self._pools(), key=lambda pair: _useful_pages(*pair))
        for done, (account, pool) in enumerate(pools):
            least = account.pages_for(pool, length)
            if self.is_busy:
                least = max(least, pool.limit)
            share = left // max(1, sum(_page_cost(*pair) for pair in pools[done:]))
            pool.limit = max(least, min(least + share, _useful_pages(account, pool)))
            left -= (pool.limit - least) * _page_cost(account, pool)

    def _pools(self) -> list[tuple[Account, PagePool]]:
        return [(account, pool) for account in self._accounts for pool in account.pools]

    def _spare_bytes(self) -> int:
        """The memory to plan with, which includes what the pools have already."""
        held = sum(pool.page_bytes * pool.allocated for _, pool in self._pools())
        return spare_bytes(self.device, held=held, asker=self)

    def _needed_bytes(self, length: int) -> int:
        """What the pools and the work of a sequence of this length take."""
        total = sum(_page_cost(account, pool) * account.pages_for(pool, length) for account, pool in self._pools())
        for account in self._accounts:
            total += account.working_bytes(length)
            if self.device.type != "cuda":  # A CPU's memory counts as free until it is first written.
                total += account.footprint.resting_bytes(min(length, account.max_length))
        return total


_BUDGETS = weakref.WeakSet[Budget]()
_REGISTRY_LOCK = fork_safe_lock()


def default_max_length(
    footprints: Sequence[Footprint], device: torch.device, context: int, *, unloaded_bytes: int = 0
) -> int:
    """The longest sequence, of up to `context` positions, that these models can run together in the free memory.

    `unloaded_bytes` is the size of their weights, if those have yet to be loaded.
    """
    spare = spare_bytes(device, _MARGINS_AT_LOAD, held=-unloaded_bytes)
    return _longest(lambda length: sum(each.total_bytes(length) for each in footprints), spare, context)


def report_freed_memory(device: torch.device) -> None:
    """Lets the pools on a device regain any limit that fell while the memory was taken."""
    with _REGISTRY_LOCK:
        for budget in _BUDGETS:
            if budget.device == device:
                budget.has_gained_memory = True


def free_bytes(device: torch.device) -> int:
    """The memory that new tensors can take, with what torch's allocator holds in reserve."""
    if device.type != "cuda":
        return available_memory_bytes()
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def spare_bytes(device: torch.device, margins: int = 1, held: int = 0, asker: Budget | None = None) -> int:
    """The memory to plan with: what is free or already the asker's, less the margins and other models' promises.

    Of the models that are idle, only the one with the largest promise counts. That leaves room for any one to start.
    """
    usable = free_bytes(device) + held
    if device.type == "cuda":
        _, total = torch.cuda.mem_get_info(device)
        margin = _GPU_MARGIN * total
    else:
        margin = _CPU_MARGIN * usable
    with _REGISTRY_LOCK:
        others = [budget for budget in _BUDGETS if budget.device == device and budget is not asker]
    promised = sum(budget.promised_bytes for budget in others if budget.is_busy)
    promised += max((budget.promised_bytes for budget in others if not budget.is_busy), default=0)
    return int(usable - margins * margin) - promised


def _longest(needed_bytes: Callable[[int], int], spare: int, most: int) -> int:
    """The greatest length, up to `most`, whose needs fit in the spare bytes."""
    if needed_bytes(most) <= spare:
        return most
    lengths = range(_LENGTH_STEP, most, _LENGTH_STEP)
    fitting = bisect_left(lengths, True, key=lambda length: needed_bytes(length) > spare)
    return min(most, max(1, fitting) * _LENGTH_STEP)


def _page_cost(account: Account, pool: PagePool) -> int:
    return account.footprint.pools[pool.window].page_cost


def _useful_pages(account: Account, pool: PagePool) -> int:
    """The size beyond which a pool would serve nothing: every row at its longest, and the pages worth keeping."""
    return MAX_DECODE_ROWS * account.footprint.pools[pool.window].pages_for(account.max_length) + account.kept_pages
