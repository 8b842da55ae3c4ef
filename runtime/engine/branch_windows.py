"""Keeps the pages that sliding layers need if a later prompt goes on from a sequence's branch points."""

from collections.abc import Sequence

from orbitquant.kernels.cache import count_pages
from orbitquant.runtime.engine.pages import PagePool
from orbitquant.runtime.engine.sequence import PagedSequence


def refresh_branch_windows(pools: Sequence[PagePool], sequence: PagedSequence) -> None:
    """Makes the idle pages in the window before each branch point the most recently used.

    A sequence holds only its present window. So the window after an agent's system prompt would otherwise be the first
    to be evicted, and without it the whole system prompt is lost to the next conversation.
    """
    for pool in pools:
        first_held = pool.first_page_read(sequence.length)  # Always 0 under full attention.
        for point in reversed(sequence.branch_points):
            for number in range(pool.first_page_read(point), min(count_pages(point), first_held)):
                match = pool.index.best_match(sequence.page_key(number, point))
                if match.tokens:
                    pool.mark_used(match.page)
