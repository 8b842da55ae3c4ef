"""Finds the longest opening of a sequence that the disk cache holds."""

import contextlib
import hashlib
import heapq
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from orbitquant.kernels.cache import PAGE_POSITIONS
from orbitquant.runtime.engine.disk.entries import Entry
from orbitquant.runtime.engine.disk.layout import SNAPSHOT, ListedEntry, entries_in, numbered, pool_kind
from orbitquant.runtime.engine.pages import PagePool
from orbitquant.runtime.engine.prefix_index import common_length
from orbitquant.runtime.engine.sequence import PagedSequence

_MOST_SIBLINGS = 64  # Of the pages that follow the same text, only the latest are opened to look for a partial match.


class EntryNames(NamedTuple):
    """Gives the entries of one paged cache their names."""

    model_folder: Path
    variant: bytes  # What else decides their bits, beyond the model's identity and a page's key.

    def entry(self, kind: str, sequence: PagedSequence, number: int, length: int) -> Entry:
        """A sequence's entry in the page with this number, with its tokens before position `length`."""
        key = sequence.page_key(number, length)
        folder = numbered(number, hashlib.sha256(self.variant + key.before).digest())
        return Entry(self.model_folder / folder, number, kind, key)

    def snapshot(self, sequence: PagedSequence, length: int) -> Entry:
        """The entry of the recurrent state after so many of a sequence's tokens."""
        return self.entry(SNAPSHOT, sequence, length // PAGE_POSITIONS, length)


class StoredPage(NamedTuple):
    """A stored page that begins with so many of the wanted tokens."""

    tokens: int
    entry: Entry


StoredPages = dict[PagePool, dict[int, StoredPage]]  # In each pool, by page number.


class StoredPrefix(NamedTuple):
    """The opening of a sequence that the disk has all the files for. They have not been checked yet."""

    length: int
    pages: StoredPages
    snapshot: Entry | None


def longest_stored_prefix(
    names: EntryNames, pools: Sequence[PagePool], sequence: PagedSequence, most: int, *, needs_snapshot: bool
) -> StoredPrefix:
    """The longest stored opening of a sequence, of up to `most` tokens."""
    pages: StoredPages = {pool: {} for pool in pools}
    snapshots: dict[int, Entry] = {}  # By length.
    page_ends = []
    for number in range(most // PAGE_POSITIONS + 1):
        begin = number * PAGE_POSITIONS
        wanted_snapshot = names.entry(SNAPSHOT, sequence, number, most)
        listed = entries_in(wanted_snapshot.folder)
        for snapshot in _snapshots_within(wanted_snapshot, listed):
            snapshots[begin + len(snapshot.key.tokens)] = snapshot
        for index, pool in enumerate(pools):
            wanted = Entry(wanted_snapshot.folder, number, pool_kind(index), wanted_snapshot.key)
            pages[pool][number] = _best_match(wanted, listed)
        page_ends.append(begin + min(pages[pool][number].tokens for pool in pools))
        # A sliding pool may have a prefix's last pages and lack its first.
        if any(pages[pool][number].tokens < PAGE_POSITIONS for pool in pools if not pool.window):
            break

    for length in sorted(snapshots if needs_snapshot else page_ends, reverse=True):
        if _has_pages_for(pages, length):
            return StoredPrefix(length, pages, snapshots.get(length))
    return StoredPrefix(0, pages, None)


def _snapshots_within(wanted: Entry, listed: list[ListedEntry]) -> list[Entry]:
    """Those of a folder's snapshots that were taken after some of the wanted tokens, and no others."""
    stored = [each for each in listed if each.kind == SNAPSHOT]
    stored_names = {each.file.name for each in stored}
    candidates = (wanted.with_tokens(wanted.key.tokens[:count]) for count in {each.tokens for each in stored})
    return [candidate for candidate in candidates if candidate.path.name in stored_names]


def _best_match(wanted: Entry, listed: list[ListedEntry]) -> StoredPage:
    """The page in a folder that holds the most leading tokens of the wanted one. That may be none of them."""
    siblings = [each for each in listed if each.kind == wanted.kind]
    if any(each.file.name == wanted.path.name for each in siblings):
        return StoredPage(len(wanted.key.tokens), wanted)
    best = StoredPage(0, wanted)
    for each in heapq.nlargest(_MOST_SIBLINGS, siblings, key=_last_use_ns):
        sibling = wanted.sibling_at(each.file.path)
        if sibling is None:
            continue
        tokens = common_length(wanted.key.tokens, sibling.key.tokens)
        if tokens > best.tokens:
            best = StoredPage(tokens, sibling)
    return best


def _last_use_ns(listed: ListedEntry) -> int:
    with contextlib.suppress(OSError):  # It may have been evicted since it was listed.
        return listed.file.stat().st_mtime_ns
    return 0


def _has_pages_for(pages: StoredPages, length: int) -> bool:
    """Whether every pool has all the positions that the token at `length` attends to."""
    last_page, in_last_page = divmod(length, PAGE_POSITIONS)
    for pool, found in pages.items():
        if in_last_page and found[last_page].tokens < in_last_page:
            return False
        if any(found[number].tokens < PAGE_POSITIONS for number in range(pool.first_page_read(length), last_page)):
            return False
    return True
