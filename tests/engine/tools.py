"""Drives a model's scheduler one turn at a time."""

from orbitquant.runtime.engine import paged_cache
from orbitquant.runtime.support.options import Settings


def submit(model, prompt, **settings):
    """The request's ticket, with the list that its events go to as `events`."""
    events = []
    ticket = model.begin_reply(prompt, Settings(**settings)).generation(events.append)
    ticket.events = events
    model.scheduler.submit(ticket)
    return ticket


def tick(model, count=1):
    scheduler = model.scheduler
    for _ in range(count):
        scheduler._guarded(scheduler._tick)


def drain(model):
    model.scheduler.run_until(lambda: not model.scheduler.busy)


def limit_pages(model, monkeypatch, pages):
    """Leaves just the free memory for so many pages in each pool."""
    pools = model.scheduler.decoder.cache.pools
    for pool in pools:
        pool.forget()
        pool.resize(1)

    def free_bytes(device):
        used = [pool.size if device.type == "cuda" else pool.touched for pool in pools]
        spare = (pool.page_bytes * (pages / paged_cache._MEMORY_SHARE - n) for pool, n in zip(pools, used, strict=True))
        return sum(spare) + 8

    monkeypatch.setattr(paged_cache, "free_bytes", free_bytes)


def assert_no_page_leaks(model):
    decoder = model.scheduler.decoder
    assert len(set(decoder.samplers._free)) == len(decoder.samplers._free) == 8
    for pool in decoder.cache.pools:
        assert not pool.holders and pool.touched <= pool.size <= pool.limit
        assert sorted([*pool.idle, *pool._free]) == list(range(pool.touched))
        assert [page for page in range(pool.size) if page in pool.index] == sorted(pool.idle)
