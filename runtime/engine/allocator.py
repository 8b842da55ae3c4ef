"""Hands pages out to sequences as they grow, in such a way that no request waits for ever."""

from collections import Counter
from collections.abc import Sequence

import torch

from orbitquant.kernels.cache import PAGE_POSITIONS, count_pages
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.engine.banker import Holding, PoolForecast, can_all_finish
from orbitquant.runtime.engine.footprint import Footprint
from orbitquant.runtime.engine.pages import PagePool
from orbitquant.runtime.engine.sequence import PagedSequence

# The pages that a pool starts with.
FIRST_PAGES = 8
FIRST_PAGES_SAVING_MEMORY = 2
_KEPT_POSITIONS = 16384  # Of finished requests, unless `_KEPT_REQUESTS` of the longest one take more.
_KEPT_REQUESTS = 4  # An agent's conversation must outlast those of its subagents and its side requests.
_CLAIMED_POSITIONS = 2048  # A request that may be preempted claims so many new positions at a time.


class PageAllocator:
    """Knows the open requests, the pages that each holds, and the length that each has claimed.

    A claim is the most that a request will need before it ends or asks again. By the banker's algorithm, a page is
    handed out only if all requests could still reach the ends of their claims, one after another. A request that is
    refused keeps what it has, and waits.

    Most replies end long before their token limit. So a request may claim just its next stretch, and renew that claim.
    If no request can renew its own, the scheduler preempts one.
    """

    def __init__(self, pools: Sequence[PagePool], footprint: Footprint, *, saves_memory: bool) -> None:
        self._pools = pools
        self._footprint = footprint
        self._saves_memory = saves_memory
        self._first_pages = FIRST_PAGES_SAVING_MEMORY if saves_memory else FIRST_PAGES
        self.requests: list[list[PagedSequence]] = []  # The sequences of each open one.
        self._longest_request = 0  # The positions of the longest finished one.

    def free_indices(self) -> list[int]:
        """The rows of the page tables that no sequence has."""
        in_use = {sequence.index for request in self.requests for sequence in request}
        return [index for index in range(MAX_DECODE_ROWS) if index not in in_use]

    def can_ever_hold(self, length: int) -> bool:
        """Whether a sequence of this length would fit if it were alone. A sliding window's pool always has room."""
        return all(pool.window or count_pages(length) <= pool.limit for pool in self._pools)

    def open(self, request: list[PagedSequence], reusable_pages: int, *, renews_claims: bool) -> None:
        """Registers a request's claim, and grows the pools for it, so that its steps need not be recorded twice."""
        for sequence in request:
            sequence.pages = {pool: {} for pool in self._pools}
            if renews_claims:
                sequence.claimed_length = min(sequence.final_length, len(sequence.tokens) + _CLAIMED_POSITIONS)
        for pool in self._pools:
            pool.grow(self._first_pages)
        if not self._saves_memory:
            for pool in self._pools:
                self._grow_for(pool, request, reusable_pages)
        self.requests.append(request)

    def close(self, request: list[PagedSequence]) -> None:
        """Drops a request's claim. Its sequences have yet to release their pages."""
        self.requests.remove(request)
        for sequence in request:
            self._longest_request = max(self._longest_request, sequence.length)

    def share(self, sequence: PagedSequence, cached: dict[PagePool, list[int]], length: int) -> None:
        """Lets an empty sequence hold the full pages of a cached prefix of this length."""
        full_pages = length // PAGE_POSITIONS
        for pool, pages in cached.items():
            for number in range(pool.first_page_read(length), full_pages):
                pool.hold(pages[number])
                sequence.pages[pool][number] = pages[number]
        sequence.capacity = full_pages * PAGE_POSITIONS

    def extend(self, sequence: PagedSequence, end: int) -> bool:
        """Takes new pages for a sequence's positions before `end`. False if it has to wait for them."""
        self._release_outside_window(sequence)
        numbers = range(sequence.capacity // PAGE_POSITIONS, count_pages(end))
        if not self._make_room(sequence, end, len(numbers)):
            return False
        for pool, pages in sequence.pages.items():
            for number in numbers:
                pages[number] = pool.take()
            entries = torch.tensor(list(pages.values()), dtype=torch.int32)
            pool.table[sequence.index, numbers.stop - len(entries) : numbers.stop] = entries
        sequence.capacity = numbers.stop * PAGE_POSITIONS
        return True

    def release(self, sequence: PagedSequence) -> None:
        """Releases all of a sequence's pages, the last first, so that its opening is the last to be evicted."""
        for pool, pages in sequence.pages.items():
            for page in reversed(pages.values()):
                pool.release(page)
            pages.clear()
        sequence.capacity = 0

    def clear(self) -> None:
        """Frees every page, and gives back what the pools have grown by. No request may be open."""
        for pool in self._pools:
            pool.forget()
            if pool.size > self._first_pages:
                pool.resize(self._first_pages)
        self._longest_request = 0

    @property
    def has_grown(self) -> bool:
        return any(pool.size > self._first_pages for pool in self._pools)

    @property
    def pages_worth_keeping(self) -> int:
        """How many pages of finished requests a pool should have room for."""
        return max(count_pages(_KEPT_POSITIONS), _KEPT_REQUESTS * count_pages(self._longest_request))

    def limit_idle_pages(self) -> None:
        """Settles how many pages of finished requests each pool keeps, given how far it may grow."""
        two_requests = 2 * count_pages(self._longest_request)
        for pool in self._pools:
            if self._saves_memory:
                pool.most_idle = self._first_pages
            else:
                pool.most_idle = max(min(self.pages_worth_keeping, pool.limit // 2), two_requests)

    def held_bytes(self, request: list[PagedSequence]) -> int:
        """The bytes of a request's pages."""
        return sum(pool.page_bytes * len(pages) for sequence in request for pool, pages in sequence.pages.items())

    def unallocated_bytes(self) -> int:
        """The bytes of the pages that the open requests have claimed, and that the pools do not have yet."""
        total = 0
        for pool in self._pools:
            claimed = min(len(pool.holders) + self._pages_yet_to_take(pool), pool.limit)
            total += pool.page_bytes * max(0, claimed - pool.allocated)
        return total

    def _claimed_pages(self, pool: PagePool, sequence: PagedSequence) -> int:
        """The most pages that a sequence will hold at once, within its claim."""
        return self._footprint.pools[pool.window].pages_for(sequence.claimed_length)

    def _pages_yet_to_take(self, pool: PagePool) -> int:
        """How many more pages the open requests may take within their claims."""
        sequences = (sequence for request in self.requests for sequence in request)
        return sum(max(0, self._claimed_pages(pool, each) - len(each.pages[pool])) for each in sequences)

    def _grow_for(self, pool: PagePool, newcomer: list[PagedSequence], reusable_pages: int) -> None:
        """Grows a pool until it has room for all claims, and for the idle pages that it keeps."""
        new_claim = sum(self._claimed_pages(pool, sequence) for sequence in newcomer)
        yet_to_take = self._pages_yet_to_take(pool) + max(0, new_claim - reusable_pages)
        needed = len(pool.holders) + min(len(pool.idle), pool.most_idle + 1) + yet_to_take
        if needed > pool.size:
            # The headroom makes growing rare. It follows the pages that were written, not those that are claimed.
            # A new pool gets one page of it, since a prefix from the disk leaves its partly filled page idle.
            pool.grow(needed + max(pool.touched, 1))

    def _release_outside_window(self, sequence: PagedSequence) -> None:
        for pool, pages in sequence.pages.items():
            first_needed = pool.first_page_read(sequence.length)
            for number in [number for number in pages if number < first_needed]:
                pool.release(pages.pop(number))

    def _make_room(self, sequence: PagedSequence, end: int, count: int) -> bool:
        """Prepares each pool to give a sequence `count` pages that last until `end`. False if that is not safe yet."""
        claimed_before = sequence.claimed_length
        if end > claimed_before:
            sequence.claimed_length = min(sequence.final_length, end + _CLAIMED_POSITIONS)
        is_safe = self._can_all_finish(sequence, count)
        if is_safe:
            limits_before = [pool.limit for pool in self._pools]
            for pool in self._pools:
                pool.make_room(count, self._largest_useful_size(pool))
            if limits_before != [pool.limit for pool in self._pools]:  # The device could not give what was planned.
                is_safe = self._can_all_finish(sequence, count)
        if not is_safe:
            sequence.claimed_length = claimed_before
        return is_safe

    def _largest_useful_size(self, pool: PagePool) -> int:
        if self._saves_memory:
            return len(pool.holders) + self._pages_yet_to_take(pool) + pool.most_idle
        return pool.limit

    def _can_all_finish(self, asker: PagedSequence, count: int) -> bool:
        """Whether the requests could finish in some order, if this sequence took `count` pages from each pool."""
        holdings = []
        for request in self.requests:
            if asker in request:
                holdings.append([self._holding(pool, request, count) for pool in self._pools])
            elif self.held_bytes(request):  # One that holds nothing can wait until all others have finished.
                holdings.append([self._holding(pool, request, 0) for pool in self._pools])
        forecasts = [PoolForecast(pool.limit, pool.holders, count) for pool in self._pools]
        return can_all_finish(forecasts, holdings)

    def _holding(self, pool: PagePool, request: list[PagedSequence], taking: int) -> Holding:
        # A sequence replaces its pages when a window moves on, and when LongRoPE switches to its other table.
        will_switch_rope = any(sequence.switches_rope_at(sequence.claimed_length) for sequence in request)
        return Holding(
            pages=Counter(page for sequence in request for page in sequence.pages[pool].values()),
            claimed=sum(self._claimed_pages(pool, sequence) for sequence in request),
            keeps_shared_pages=not (pool.window or will_switch_rope),
            taking=taking,
        )
