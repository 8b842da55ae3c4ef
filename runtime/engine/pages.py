"""A pool of cache pages, shared by all sequences."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from orbitquant.kernels.cache import PAGE_POSITIONS, count_pages
from orbitquant.kernels.graph import release_unused_memory
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.engine.prefix_index import PageKey, PrefixIndex
from orbitquant.runtime.network.mixers import AttentionMixer
from orbitquant.runtime.network.network import Network


class PagePool:
    """The pages of the layers that have one attention window. A page is the same positions in each of those layers.

    A page is in one of three states. It is held by one or more sequences. Or it is idle: nobody holds it, but it is
    listed in the `index` for later prompts, until it is evicted. Or it is free.
    """

    def __init__(
        self,
        mixers: Sequence[AttentionMixer],
        dtype: torch.dtype,
        network: Network,
        before_resize: Callable[[], object],
    ) -> None:
        """`before_resize` must drop everything that holds the addresses of the pool's tensors."""
        self.window = mixers[0].spec.window if mixers else 0  # 0 for full attention.
        self._lookback = network.draft_head.lookback if network.draft_head else 0
        self._before_resize = before_resize
        self._device = network.backend.device
        # The page table, which the kernels read: for each sequence and each of its page numbers, a page of the pool.
        most_pages = count_pages(network.max_length)
        self.table = torch.zeros(MAX_DECODE_ROWS, most_pages, dtype=torch.int32, device=self._device)
        self.caches = {
            mixer: replace(mixer.empty_cache(1, PAGE_POSITIONS, dtype), page_table=self.table) for mixer in mixers
        }
        self.page_bytes = sum(tensor.nbytes for cache in self.caches.values() for tensor in cache.tensors())
        self.size = 1  # The pages that it has.
        self.limit = 1  # The most that it may have, as the Budget has set it.
        self.most_idle = 0  # With more idle pages than this, the oldest is reused before a new one is touched.
        self.holders: Counter[int] = Counter()  # For each page that is held, by how many sequences.
        self.forget()

    def forget(self) -> None:
        """Makes every page free. None may be held."""
        self.index = PrefixIndex()
        self.idle: dict[int, None] = {}  # The least recently used first.
        self.touched = 0  # Pages from this one on have never been written, so on a CPU they take no memory yet.
        self._free: list[int] = []
        self.table.zero_()

    @property
    def allocated(self) -> int:
        """How many pages take memory. On a CPU that is only those that have been written."""
        return self.size if self._device.type == "cuda" else self.touched

    def first_page_read(self, position: int) -> int:
        """The number, in its sequence, of the first page that a token at this position, or its draft, attends to."""
        if not self.window:
            return 0
        return max(0, position + 1 - self.window - self._lookback) // PAGE_POSITIONS

    def take(self) -> int:
        """Holds a page for writing. One must be available, and `make_room` must have been called for it."""
        must_evict = len(self.idle) > self.most_idle or self.touched >= self.size
        if not self._free and self.idle and must_evict:
            least_recently_used = next(iter(self.idle))
            self._make_free(least_recently_used)
        if not self._free:
            self._free.append(self.touched)
            self.touched += 1
        page = self._free.pop()
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        """Counts one more sequence that uses a page."""
        self.idle.pop(page, None)
        self.holders[page] += 1

    def release(self, page: int) -> None:
        """Counts one sequence less. After the last, a listed page becomes idle, and any other becomes free."""
        self.holders[page] -= 1
        if self.holders[page]:
            return
        del self.holders[page]
        if page not in self.index:
            self._make_free(page)
            return
        self.idle[page] = None
        for other in self.index.covered_by(page):
            if other in self.idle:
                self._make_free(other)

    def mark_used(self, page: int) -> None:
        """Makes a page the last to be evicted, if it is idle."""
        if page in self.idle:
            del self.idle[page]
            self.idle[page] = None

    def withdraw(self, page: int, key: PageKey) -> None:
        """Keeps new sequences from finding a page, unless it has since been given other tokens."""
        if self.index.key_of(page) != key:
            return
        if page in self.idle:
            self._make_free(page)
        else:
            self.index.remove(page)

    def _make_free(self, page: int) -> None:
        self.idle.pop(page, None)
        self.index.remove(page)
        self._free.append(page)

    def copy(self, source: int, target: int) -> None:
        """Copies a whole page, since the order of the positions within it is the kernels' business."""
        if source == target:  # The source was idle, and has been evicted to serve as the target.
            return
        for cache in self.caches.values():
            for tensor in cache.tensors():
                tensor[target] = tensor[source]

    def make_room(self, count: int, most: int) -> None:
        """Grows, if need be, so that so many pages can be taken. It doubles, up to `most`, since growing copies it."""
        needed = len(self.holders) + min(len(self.idle), self.most_idle) + count
        if needed > self.size:
            self.grow(max(needed, min(2 * self.size, most)))

    def grow(self, size: int) -> None:
        """Grows towards this size, within the limit. The limit falls if the device has less memory than was planned."""
        while self.size < min(size, self.limit):
            target = min(size, self.limit)
            try:
                self.resize(target)
                return
            except torch.OutOfMemoryError:
                self.limit = (self.size + target) // 2
            # The layers that have grown give that back. One that cannot is merely larger than it need be.
            with contextlib.suppress(torch.OutOfMemoryError):
                self.resize(self.size)

    def resize(self, size: int) -> None:
        """Moves to new tensors, a layer at a time, so that the old and the new pool are never both whole."""
        self._before_resize()
        self.size = min(self.size, size)  # Every layer has so many pages, even if one fails to move.
        for mixer in self.caches:
            if len(self.caches[mixer].keys) != size:
                self._move(mixer, size)
        self.size = size
        release_unused_memory(self._device)

    def _move(self, mixer: AttentionMixer, size: int) -> None:
        old = self.caches[mixer]
        new = replace(mixer.empty_cache(size, PAGE_POSITIONS, old.keys.dtype), page_table=self.table)
        for target, source in zip(new.tensors(), old.tensors(), strict=True):
            target[: self.touched] = source[: self.touched]
        self.caches[mixer] = new
