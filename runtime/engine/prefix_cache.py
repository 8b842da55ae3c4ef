"""Offers each sequence's pages to later prompts, and finds the longest cached prefix of a new one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orbitquant.kernels.cache import PAGE_POSITIONS, count_pages
from orbitquant.runtime.engine.branch_windows import refresh_branch_windows
from orbitquant.runtime.engine.pages import PagePool
from orbitquant.runtime.engine.prefix_index import PageKey, PageMatch
from orbitquant.runtime.engine.sequence import PagedSequence


class CachedPrefix(NamedTuple):
    """The opening of a prompt that is cached in every pool."""

    length: int
    pages: dict[PagePool, list[int]]  # By page number. A sliding pool's are valid only within its window.


@dataclass
class _Published:
    """What one sequence has offered for reuse, so that this can be taken back."""

    length: int = 0
    keys: dict[tuple[PagePool, int], PageKey] = field(default_factory=dict)  # By pool and page.


class PrefixCache:
    """Fills and searches the pools' indexes. It never takes or frees a page: a pool unlists those that it evicts."""

    def __init__(self, pools: Sequence[PagePool], *, enabled: bool) -> None:
        """Unless it is `enabled`, it publishes nothing, and so finds nothing."""
        self._pools = pools
        self._enabled = enabled
        self._published: dict[PagedSequence, _Published] = defaultdict(_Published)

    def longest_prefix(self, sequence: PagedSequence, most: int | None = None) -> CachedPrefix:
        """The longest cached opening of a sequence, of up to `most` tokens.

        Its last token never counts, since its logits are needed.
        """
        if most is None:
            most = len(sequence.tokens) - 1
        keys = [sequence.page_key(number, most) for number in range(count_pages(most))]
        matches = {pool: [pool.index.best_match(key) for key in keys] for pool in self._pools}
        # The search runs backwards, since a sliding pool may have a prefix's last pages and lack its first.
        for last_page in reversed(range(len(keys))):
            in_last_page = min(found[last_page].tokens for found in matches.values())
            length = last_page * PAGE_POSITIONS + in_last_page
            if in_last_page and _has_earlier_pages(matches, last_page, length):
                pages = {pool: [match.page for match in found] for pool, found in matches.items()}
                return CachedPrefix(length, pages)
        return CachedPrefix(0, {})

    def publish(self, sequence: PagedSequence) -> None:
        """Lets other sequences find what this one has cached so far."""
        refresh_branch_windows(self._pools, sequence)
        published = self._published[sequence]
        # Steps that were queued past a request's end wrote nothing, or tokens that the host has not seen.
        length = min(sequence.length, len(sequence.tokens) - 1)
        if not self._enabled or length <= published.length:
            return
        for number in range(published.length // PAGE_POSITIONS, count_pages(length)):
            for pool, pages in sequence.pages.items():
                if number in pages:
                    key = sequence.page_key(number, length)
                    pool.index.add(pages[number], key)
                    published.keys[pool, pages[number]] = key
        published.length = length

    def published_length(self, sequence: PagedSequence) -> int:
        """How many of a sequence's positions are final, and listed for reuse."""
        return self._published[sequence].length

    def set_published_length(self, sequence: PagedSequence, position: int) -> None:
        """Has a sequence's next `publish` begin at this position: at 0 after a restart, or behind shared pages."""
        self._published[sequence].length = position

    def withdraw(self, sequence: PagedSequence) -> None:
        """Takes back the pages that a sequence has published, and lets it publish no more."""
        published = self._published[sequence]
        for (pool, page), key in published.keys.items():
            pool.withdraw(page, key)
        published.length = sequence.final_length

    def forget(self, sequence: PagedSequence) -> None:
        """Drops the record of a sequence that has ended. Its pages stay listed."""
        self._published.pop(sequence, None)


def _has_earlier_pages(matches: dict[PagePool, list[PageMatch]], last_page: int, length: int) -> bool:
    """Whether every pool has, in full, the pages before `last_page` that the token at `length` attends to."""
    for pool, found in matches.items():
        needed = found[pool.first_page_read(length) : last_page]
        if any(match.tokens < PAGE_POSITIONS for match in needed):
            return False
    return True
