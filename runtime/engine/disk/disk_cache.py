"""One paged cache's tier on disk: what is written to it, and when."""

import contextlib
import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from orbitquant.kernels.cache import PAGE_POSITIONS
from orbitquant.runtime.engine.disk.contents import PageBytes, state_bytes, state_of
from orbitquant.runtime.engine.disk.entries import Entry
from orbitquant.runtime.engine.disk.layout import SNAPSHOT, delete_entry, pool_kind, prompts_folder
from orbitquant.runtime.engine.disk.search import EntryNames, StoredPrefix, longest_stored_prefix
from orbitquant.runtime.engine.disk.writer import Use, Write, finish_writes, shared_writer
from orbitquant.runtime.engine.pages import PagePool
from orbitquant.runtime.engine.sequence import PagedSequence
from orbitquant.runtime.engine.snapshots import SnapshotKey, StateSnapshots
from orbitquant.runtime.network.network import Network

_LONGEST_BACKLOG = 16384  # Entries, which are only keys.


@dataclass
class _Record:
    """What has been offered to the disk of one sequence."""

    use: Use
    full_pages: int = 0
    entries: set[Entry] = field(default_factory=set)


class _Offer(NamedTuple):
    """An entry that waits for room in the writer's queue. Until then its contents stay where they are cached."""

    use: Use
    entry: Entry
    needs: Sequence[Entry]


class DiskCache:
    """Writes a paged cache's pages and snapshots to disk as they are computed, and reads them back.

    The scheduler's thread only copies them to the host, and the Writer does the rest. If the disk falls behind, entries
    wait in a backlog, and those that are evicted from memory meanwhile are not stored.
    """

    def __init__(
        self,
        network: Network,
        limit_bytes: int,
        pools: Sequence[PagePool],
        snapshots: StateSnapshots | None,
        snapshot_bytes: int,
    ) -> None:
        """The network must have an identity. `snapshot_bytes` is the size of one recurrent state."""
        assert network.identity
        self._root = prompts_folder()
        self._model_folder = self._root / network.identity
        self._backend = network.backend
        self._limit_bytes = limit_bytes
        self._pools = {pool_kind(index): pool for index, pool in enumerate(pools)}
        self._page_bytes = {pool: PageBytes(pool) for pool in pools}
        self._shapes = repr([(pool.window, self._page_bytes[pool].shapes) for pool in pools])
        self._snapshots = snapshots
        self._snapshot_bytes = snapshot_bytes
        self._records: dict[PagedSequence, _Record] = {}
        self._backlog = deque[_Offer](maxlen=_LONGEST_BACKLOG)

    # Reading

    def longest_prefix(self, sequence: PagedSequence, most: int) -> StoredPrefix:
        """The longest stored opening of a sequence, of up to `most` tokens."""
        pools = list(self._pools.values())
        return longest_stored_prefix(self._names(), pools, sequence, most, needs_snapshot=self._snapshots is not None)

    def read_page(self, stored: StoredPrefix, number: int, pool: PagePool, page: int) -> None:
        """Fills a pool's page with a stored prefix's page of this number. Raises UnreadableEntry."""
        files = stored.pages[pool]
        contents = files[number].entry.read(pool.page_bytes)
        if number + 1 in files:
            files[number + 1].entry.read_ahead()
        self._page_bytes[pool].copy_in(page, contents)

    def read_snapshot(self, entry: Entry) -> None:
        """Adds a snapshot to those in memory, unless it is among them. Raises UnreadableEntry."""
        assert self._snapshots
        key = _snapshot_key(entry)
        if key not in self._snapshots.saved:
            self._snapshots.add(key, state_of(entry.read(self._snapshot_bytes)))

    # Writing

    def follow(self, sequence: PagedSequence) -> None:
        """Keeps what a sequence publishes from now on, and marks the stored part of its prefix as used."""
        self._records[sequence] = _Record(Use(self._root, self._limit_bytes))
        self.save(sequence, sequence.length, with_end=False)
        if self._snapshots:
            # Later prompts may go on from snapshots that this one has passed, and that only the disk has.
            for length in sequence.branch_points:
                if length < sequence.length:
                    self._offer(sequence, self._names().snapshot(sequence, length))
            self._submit_backlog()

    def save(self, sequence: PagedSequence, length: int, *, with_end: bool) -> None:
        """Offers the full pages of a sequence that has published so many positions.

        With `with_end`, it adds the partly filled page, and the snapshots that later prompts are likely to go on from.
        """
        record = self._records.get(sequence)
        if record is None:
            return
        names = self._names()
        full_pages, in_last_page = divmod(length, PAGE_POSITIONS)
        numbers = list(range(record.full_pages, full_pages))
        record.full_pages = full_pages
        if with_end and in_last_page:
            numbers.append(full_pages)
        for number in numbers:
            for kind in self._pools:
                self._offer(sequence, names.entry(kind, sequence, number, length))
        if with_end and self._snapshots:
            for key in self._snapshots.expected_of(sequence, length):
                self._offer(sequence, names.snapshot(sequence, key.length))
        self._submit_backlog()

    def withdraw(self, sequence: PagedSequence) -> None:
        """Deletes all that a sequence has used or added, and stores no more of it."""
        record = self._records.pop(sequence, None)
        if record is None:
            return
        record.use.is_withdrawn = True
        for entry in record.entries:
            with contextlib.suppress(OSError):
                delete_entry(entry.path)

    def forget(self, sequence: PagedSequence) -> None:
        """Stops following a sequence. What it has offered is still written."""
        self._records.pop(sequence, None)

    def flush(self) -> None:
        """Waits until the whole backlog is on disk."""
        finish_writes()
        while self._backlog:
            self._submit_backlog()
            finish_writes()

    def _names(self) -> EntryNames:
        # A GPU can fall back to other arithmetic while it runs.
        return EntryNames(self._model_folder, f"{self._shapes}{self._backend.fallbacks}".encode())

    def _offer(self, sequence: PagedSequence, entry: Entry) -> None:
        record = self._records[sequence]
        if entry in record.entries:
            return
        record.entries.add(entry)
        needs = []
        if entry.page_number:
            names = self._names()
            before = entry.page_number - 1
            full_kinds = [kind for kind, pool in self._pools.items() if not pool.window]
            needs = [names.entry(kind, sequence, before, entry.length) for kind in full_kinds]
        self._backlog.append(_Offer(record.use, entry, needs))

    def _submit_backlog(self) -> None:
        writer = shared_writer()
        while self._backlog and writer.has_room:
            offer = self._backlog.popleft()
            if not (offer.use.is_refused or offer.use.is_withdrawn):
                with contextlib.suppress(torch.OutOfMemoryError, MemoryError):  # The disk cache only saves time.
                    writer.submit(self._write_for(offer))

    def _write_for(self, offer: _Offer) -> Write:
        """The write of an entry. It has contents only if the disk lacks them, and memory still has them."""
        use, entry, needs = offer
        only_marking = Write(use, entry, needs)
        if os.path.exists(entry.path):
            return only_marking
        if entry.kind == SNAPSHOT:
            assert self._snapshots
            snapshot = self._snapshots.saved.get(_snapshot_key(entry))
            if snapshot is None:
                return only_marking
            return Write(use, entry, needs, partial(state_bytes, snapshot.state), self._snapshot_bytes)
        pool = self._pools[entry.kind]
        match = pool.index.best_match(entry.key)
        if match.tokens < len(entry.key.tokens):
            return only_marking
        return Write(use, entry, needs, self._page_bytes[pool].copy_out(match.page, match.tokens), pool.page_bytes)


def _snapshot_key(entry: Entry) -> SnapshotKey:
    return SnapshotKey(entry.length, entry.key.digest())
