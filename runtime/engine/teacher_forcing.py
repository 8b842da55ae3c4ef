"""Logits for given tokens, through the same prefill, step and cache as generation."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from orbitquant.errors import NumericalError
from orbitquant.kernels.graph import record_replay, synchronize
from orbitquant.runtime.engine.decoder import DecodeOptions
from orbitquant.runtime.engine.forward import PREFILL_CHUNK, Forward, make_rows
from orbitquant.runtime.network.layer import PromptSpan
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.network.workspace import Workspace


def forced_logits(network: Network, options: DecodeOptions, ids: Sequence[int], prefill: int) -> Tensor:
    """float32 [len(ids), vocabulary] on the CPU, from the full head."""
    logits = torch.empty(len(ids), network.architecture.vocabulary)
    done = 0
    for block in logit_blocks(options.forward(network, 1, len(ids)), ids, prefill, graph=options.graph):
        logits[done : (done := done + len(block))] = block
    return checked_finite(logits)


def checked_finite(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise NumericalError("the logits hold NaN or infinity. The weights are probably damaged; replace them.")
    return logits


def logit_blocks(forward: Forward, ids: Sequence[int], prefill: int, *, graph: bool) -> Iterator[Tensor]:
    """The prefilled rows in chunks, then one row per step. A block is valid until the next is asked for."""
    network, backend = forward.network, forward.network.backend
    vocabulary = network.architecture.vocabulary
    if prefill > forward.capacity:
        forward.grow_to_hold(prefill, len(ids))
    for hidden in forward.prefill(ids[:prefill], PromptSpan(0, 0, network.rope_offset(prefill))).split(PREFILL_CHUNK):
        work = Workspace(len(hidden), backend.device)
        backend.record(list(network.head.ops(hidden, work.floats("logits", vocabulary), work)))()
        yield work.floats("logits", vocabulary)

    work, step = Workspace(1, backend.device), None
    logits = work.floats("logits", vocabulary)
    for position in range(prefill, len(ids)):
        if position == forward.capacity:
            synchronize(backend.device)
            step = None
            forward.grow_to_hold(position + 1, len(ids))
        if position == network.architecture.rope_switch:
            forward.switch_rope(0, ids[: position + 1])
        forward.rows.copy_(make_rows([ids[position]], PromptSpan(0, position, network.rope_offset(position + 1))))
        if step is None:
            ops = [*forward.step_ops(work), *network.head.ops(forward.residual, logits, work)]
            step = record_replay(backend, ops, graph=graph)
        step.run()
        yield logits
