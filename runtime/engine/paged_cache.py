"""The KV cache of all layers, with their recurrent states: a sequence's way from its opening to its close."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from orbitquant.errors import InputError
from orbitquant.kernels.cache import PAGE_POSITIONS, Cache, count_pages
from orbitquant.runtime.engine.allocator import PageAllocator
from orbitquant.runtime.engine.budget import Account, Budget
from orbitquant.runtime.engine.disk.disk_cache import DiskCache
from orbitquant.runtime.engine.disk.entries import UnreadableEntry
from orbitquant.runtime.engine.disk.search import StoredPrefix
from orbitquant.runtime.engine.footprint import Footprint
from orbitquant.runtime.engine.options import EngineOptions
from orbitquant.runtime.engine.pages import PagePool
from orbitquant.runtime.engine.prefix_cache import PrefixCache
from orbitquant.runtime.engine.prompt import Prompt
from orbitquant.runtime.engine.sequence import PagedSequence
from orbitquant.runtime.engine.slices import Progress, Slices
from orbitquant.runtime.engine.snapshots import StateSnapshots
from orbitquant.runtime.engine.states import RecurrentStates, StateOwner
from orbitquant.runtime.network.mixers import AttentionMixer
from orbitquant.runtime.network.network import Network


class PagedCache:
    """Keeps the parts of the cache in step.

    The PageAllocator says which sequence holds which pages. The PrefixCache finds pages by their tokens. StateSnapshots
    does the same for recurrent states, if the model has any. The DiskCache, if there is one, keeps both for later runs.

    A sequence is opened, starts from its longest cached prefix, is extended page by page, and is closed. What it has
    computed is published after each prefill chunk, before each new page and at its close.
    """

    def __init__(
        self, network: Network, options: EngineOptions, budget: Budget, before_resize: Callable[[], object]
    ) -> None:
        """`before_resize` must drop everything that holds the addresses of the pools' tensors."""
        self._network = network
        self._options = options
        self.budget = budget
        head = network.draft_head
        # An MTP layer counts as the model's last, so that its keys and its state are reused and stored with the rest.
        has_mtp = head is not None and head.spec.has_cache
        architecture = network.architecture if has_mtp else network.architecture.without_draft_head()
        self.footprint = Footprint.of(
            architecture,
            network.backend,
            options.cache_dtype,
            quantized=network.quantizes_activations,
            tower_bytes=network.tower.working_bytes if network.tower else 0,
        )
        layers = [*network.layers, *(head.cache_layers if head else ())]
        attentions = [layer.mixer for layer in layers if isinstance(layer.mixer, AttentionMixer)]
        self._writer_of = _cache_writers(attentions) | (head.writers if head else {})
        self.pools = [PagePool(group, options.cache_dtype, network, before_resize) for group in _by_window(attentions)]
        self._pool_of = {mixer: pool for pool in self.pools for mixer in pool.caches}
        self.allocator = PageAllocator(self.pools, self.footprint, saves_memory=options.saves_memory)
        self._prefixes = PrefixCache(self.pools, enabled=options.prompt_cache)

        self.states: RecurrentStates | None = None
        self.snapshots: StateSnapshots | None = None
        owners: list[StateOwner] = [owner for layer in layers for owner in layer.state_owners]
        if head and has_mtp:
            owners.append(head)
        if owners:
            self.states = RecurrentStates(owners, network.backend.device)
            if options.prompt_cache:
                self.snapshots = StateSnapshots(self.states, self.footprint.snapshots)

        self._disk: DiskCache | None = None
        if options.disk_cache_bytes and network.identity:
            state_bytes = self.footprint.state_bytes
            self._disk = DiskCache(network, options.disk_cache_bytes, self.pools, self.snapshots, state_bytes)

        self._account = Account(self.footprint, network.max_length, self.pools)
        budget.add(self._account)

    def open(
        self, prompts: Sequence[Prompt], new_positions: int, *, renews_claims: bool = False
    ) -> list[PagedSequence]:
        """Starts a request's sequences, each of which may grow by `new_positions`. They hold no pages yet.

        With `renews_claims`, only the first of those positions are claimed. The caller must then be able to give way.
        """
        self._plan_memory()
        if not self.allocator.can_ever_hold(max(map(len, prompts))):
            raise self.out_of_pages(sum(map(len, prompts)))
        indices = iter(self.allocator.free_indices())
        rope_switch = self._network.architecture.rope_switch
        sequences = [PagedSequence(next(indices), prompt, new_positions, rope_switch) for prompt in prompts]
        reusable_pages = sum(self.reusable_length(sequence) // PAGE_POSITIONS for sequence in sequences)
        self.allocator.open(sequences, reusable_pages, renews_claims=renews_claims)
        self._update_account()
        return sequences

    def reusable_length(self, sequence: PagedSequence) -> int:
        """How many of an empty sequence's tokens need not be computed."""
        length = self._prefixes.longest_prefix(sequence).length
        if self.snapshots:
            return self.snapshots.longest_prefix(sequence, length)
        return length

    def restore(self, sequence: PagedSequence) -> Slices:
        """Brings an empty sequence's longest prefix on disk into memory, if that has only a shorter one.

        The sequence is empty again afterwards. `start_from_prefix` must follow at once, before the pages are evicted.
        """
        most = len(sequence.tokens) - 1
        while self._disk and most > self.reusable_length(sequence):
            stored = self._disk.longest_prefix(sequence, most)
            if stored.length <= self.reusable_length(sequence):
                return
            try:
                yield from self._read_from_disk(self._disk, sequence, stored)
                most = 0
            except UnreadableEntry as damage:
                most = damage.entry.longest_prefix_without
            self.empty(sequence)

    def start_from_prefix(self, sequence: PagedSequence) -> bool:
        """Gives an empty sequence its longest cached prefix. False if it has to wait for pages.

        Full pages are shared. The last, partly filled one is copied, since the sequence goes on writing to it.
        """
        prefix = self._prefixes.longest_prefix(sequence)
        length = prefix.length
        if self.snapshots:
            length = self.snapshots.longest_prefix(sequence, prefix.length)
            self.snapshots.restore(sequence, length)
            self.snapshots.plan(sequence, length, prefix.length)

        full_pages, in_last_page = divmod(length, PAGE_POSITIONS)
        self.allocator.share(sequence, prefix.pages, length)
        sequence.advance(full_pages * PAGE_POSITIONS)
        self._prefixes.set_published_length(sequence, sequence.length)
        # This takes the page of the first uncached token, into which any partly filled page is copied.
        if not self.extend(sequence, length + 1):
            self.empty(sequence)
            return False
        if in_last_page:
            for pool, pages in prefix.pages.items():
                pool.copy(pages[full_pages], sequence.pages[pool][full_pages])
            sequence.advance(in_last_page)
        if self._disk:
            self._disk.follow(sequence)
        return True

    def extend(self, sequence: PagedSequence, end: int) -> bool:
        """Makes room for a sequence's positions before `end`. False if it has to wait for pages."""
        if end <= sequence.capacity:
            return True
        self._prefixes.publish(sequence)  # First, since a sliding layer is about to release its oldest pages.
        self._save_to_disk(sequence)
        if not self.allocator.extend(sequence, end):
            return False
        self._update_account()
        self._network.tables.fill(sequence.capacity)
        return True

    def snapshot_lengths(self, sequence: PagedSequence) -> list[int]:
        """The lengths at which a sequence's prefill must end a chunk, so that its recurrent state can be saved."""
        if self.snapshots:
            return self.snapshots.planned_lengths(sequence)
        return []

    def add_chunk(self, sequence: PagedSequence, end: int) -> None:
        """Counts a prefill chunk that ends at `end` as cached, and offers it for reuse."""
        sequence.advance(end - sequence.length)
        self._prefixes.publish(sequence)
        if self.snapshots:
            self.snapshots.save_if_due(sequence)
        # What a later prompt is likely to go on from is written now, in case the process is killed during the reply.
        self._save_to_disk(sequence, with_end=end == len(sequence.tokens) or end in self.snapshot_lengths(sequence))

    def empty(self, sequence: PagedSequence) -> None:
        """Takes a sequence back to length 0. Its pages can be reused, also by itself, until they are evicted."""
        self._prefixes.publish(sequence)
        if self._disk:
            self._save_to_disk(sequence, with_end=True)
            self._disk.forget(sequence)
        self.allocator.release(sequence)
        sequence.restart()
        self._prefixes.set_published_length(sequence, 0)
        if self.snapshots:
            self.snapshots.cancel_plan(sequence)

    def withdraw(self, sequence: PagedSequence) -> None:
        """Takes back all that a sequence has offered for reuse, and lets it offer no more, since it may hold NaN."""
        self._prefixes.withdraw(sequence)
        if self.snapshots:
            self.snapshots.withdraw(sequence)
        if self._disk:
            self._disk.withdraw(sequence)
        sequence.has_final_state = False

    def close(self, sequences: list[PagedSequence]) -> None:
        """Ends a request. Its pages and its final state stay, for later prompts that begin alike."""
        self.allocator.close(sequences)
        for sequence in sequences:
            if self.snapshots:
                if sequence.has_final_state:
                    self.snapshots.save(sequence, len(sequence.tokens) - 1)
                self.snapshots.forget(sequence)
            self.empty(sequence)
            self._prefixes.forget(sequence)
        self._update_account()

    def clear(self) -> None:
        """Forgets all prompts, and gives back what the pools have grown by. No request may be open."""
        if self.snapshots:
            self.snapshots.saved.clear()
        self.allocator.clear()
        self._update_account()

    def flush(self) -> None:
        """Waits until the disk cache has all that was meant for it."""
        if self._disk:
            self._disk.flush()

    def discard(self) -> None:
        """Frees the pages and the states at once. The cache is of no use afterwards."""
        self._disk = None
        self.states = None
        self.snapshots = None
        for pool in self.pools:
            pool.caches.clear()
        self.budget.close()

    @property
    def has_grown(self) -> bool:
        """Whether `clear` would give memory back."""
        return self.allocator.has_grown or bool(self.snapshots and self.snapshots.saved)

    def of_mixer(self, mixer: AttentionMixer, positions: int | None = None) -> Cache:
        """A layer's cache, valid until a pool is resized. With `positions`, ops need plan for no more than those."""
        writer = self._writer_of[mixer]
        pool = self._pool_of[writer]
        if positions is None:
            return pool.caches[writer]
        return replace(pool.caches[writer], page_table=pool.table[:, : count_pages(positions)])

    def has_room_for_steps(self, step_bytes: int) -> bool:
        """Whether the budget lets the recorded steps take so many bytes."""
        return self.budget.has_room_for_steps(self._account, step_bytes)

    def out_of_pages(self, positions: int) -> InputError:
        """The error for a request that does not fit even alone."""
        remedy = "fewer tokens" if self._options.cache_dtype == torch.int8 else "--kv int8 or fewer tokens"
        return InputError(f"a cache of {positions} positions does not fit in the free memory. Use {remedy}.")

    def _read_from_disk(self, disk: DiskCache, sequence: PagedSequence, stored: StoredPrefix) -> Slices:
        """Fills an empty sequence with a stored prefix, a page in each slice. What memory has of it is not read."""
        in_memory = self._prefixes.longest_prefix(sequence, stored.length)
        self.allocator.share(sequence, in_memory.pages, in_memory.length)
        sequence.advance(sequence.capacity)
        self._prefixes.set_published_length(sequence, sequence.length)
        for number in range(sequence.length // PAGE_POSITIONS, count_pages(stored.length)):
            end = min((number + 1) * PAGE_POSITIONS, stored.length)
            while not self.extend(sequence, end):
                yield Progress.NEEDS_PAGES
            for pool, pages in sequence.pages.items():
                if number < pool.first_page_read(stored.length):
                    pool.release(pages.pop(number))  # It would only leave the window again.
                else:
                    disk.read_page(stored, number, pool, pages[number])
            sequence.advance(end - sequence.length)
            yield Progress.MADE
        if stored.snapshot:
            disk.read_snapshot(stored.snapshot)

    def _save_to_disk(self, sequence: PagedSequence, *, with_end: bool = False) -> None:
        if self._disk:
            self._disk.save(sequence, self._prefixes.published_length(sequence), with_end=with_end)

    def _plan_memory(self) -> None:
        """Settles how far the pools may grow, and how many pages of finished requests they keep."""
        self._account.kept_pages = self.allocator.pages_worth_keeping
        self.budget.fit_pools()
        self.allocator.limit_idle_pages()

    def _update_account(self) -> None:
        """Tells the budget, and so the device's other models, what this cache has taken and claimed."""
        self._account.requests = len(self.allocator.requests)
        self._account.claimed_bytes = self.allocator.unallocated_bytes()
        if self.snapshots:
            self._account.snapshot_bytes = len(self.snapshots.saved) * self.footprint.snapshot_bytes
        self.budget.update()


def _cache_writers(mixers: Sequence[AttentionMixer]) -> dict[AttentionMixer, AttentionMixer]:
    """For each attention layer, the one that fills the cache that it reads: itself, or an earlier layer."""
    writers = {}
    latest: dict[str | None, AttentionMixer] = {}
    for mixer in mixers:
        if mixer.spec.stores:
            latest[mixer.spec.shared_cache] = mixer
        writers[mixer] = latest[mixer.spec.shared_cache]
    return writers


def _by_window(mixers: Sequence[AttentionMixer]) -> list[list[AttentionMixer]]:
    """The layers that store keys and values, in a group for each attention window. Each group gets a pool."""
    groups: dict[int, list[AttentionMixer]] = {}
    for mixer in mixers:
        if mixer.spec.stores:
            groups.setdefault(mixer.spec.window, []).append(mixer)
    # A model without attention gets an empty pool, which still tells how far two prompts begin alike.
    return list(groups.values()) or [[]]
