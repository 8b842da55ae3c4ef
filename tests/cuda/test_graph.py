"""A capture must survive what else goes on in the process."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from orbitquant.kernels.backend import TorchBackend
from orbitquant.kernels.graph import record_replay, synchronize
from orbitquant.kernels.op import TorchCall

GPU = TorchBackend(torch.device("cuda", 0))


@pytest.mark.parametrize("collecting", [True, False])
@pytest.mark.parametrize("fails", [True, False])
def test_the_collector_rests_during_a_capture_and_is_put_back(monkeypatch, collecting, fails):
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    seen = []

    def work():
        seen.append(gc.isenabled())
        if fails and len(seen) == 2:
            raise RuntimeError("not capturable")

    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(RuntimeError, match="not capturable") if fails else contextlib.nullcontext():
            record_replay(GPU, [TorchCall(work)], graph=True)
        assert seen == [False, False] and gc.isenabled() == collecting
    finally:
        gc.enable()


def count_to_three(*other_ops):
    total = torch.zeros(1, device=GPU.device)
    replay = record_replay(GPU, [TorchCall(lambda: total.add_(1)), *other_ops], graph=True, state=[total])
    for _ in range(3):
        replay.run()
    synchronize(GPU.device)
    return int(total)


@pytest.mark.gpu
def test_a_graph_that_turns_to_garbage_does_not_spoil_a_capture():
    spare = torch.zeros(1, device=GPU.device)
    graphs = [record_replay(GPU, [TorchCall(spare.zero_)], graph=True) for _ in range(2)]

    def litter():
        cycle = [graphs.pop()]
        cycle.append(cycle)
        del cycle
        return [[] for _ in range(10_000)]  # Enough new objects to start a collection.

    assert count_to_three(TorchCall(litter)) == 3


@pytest.mark.gpu
def test_threads_capture_and_wait_side_by_side():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: count_to_three(), range(40))) == [3] * 40
