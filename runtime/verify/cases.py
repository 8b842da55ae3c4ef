"""Prompts that take a model through each part of its decode path, and what is measured on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from orbitquant.kernels.cache import PAGE_POSITIONS
from orbitquant.runtime.engine.allocator import FIRST_PAGES_SAVING_MEMORY
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.engine.scheduler import Scheduler
from orbitquant.runtime.engine.sequence import PagedSequence
from orbitquant.runtime.engine.teacher_forcing import TeacherForcing, checked_finite
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.layer_specs import AttentionSpec
from orbitquant.runtime.support.options import Sampling
from orbitquant.runtime.verify.metrics import Decision, decisions, divergences, error_of_mean, least_cosine

STEPS = 32
# The long prompt takes several chunks on a CPU, and the growing one outgrows a pool's first pages as it is continued.
PROMPT_TOKENS = {"short": 16, "long": 1100, "growing": FIRST_PAGES_SAVING_MEMORY * PAGE_POSITIONS - STEPS // 2}


def greedy_tokens(scheduler: Scheduler, prompt: Sequence[int], steps: int) -> list[int]:
    """Continues a prompt greedily through the recorded decode steps, from an empty cache."""
    ids = range(scheduler.network.architecture.vocabulary)
    scheduler.clear_cache()
    return list(scheduler.tokens(Generation(Request(prompt, Sampling(temperature=0), steps, ids))))


class ForcedContinuation(NamedTuple):
    """What teacher forcing has found."""

    logits: Tensor  # Those that predict each forced token.
    rows_lost: int  # The cached positions that changed after they were written.


def forced_continuation(scheduler: Scheduler, prompt: Sequence[int], forced: Sequence[int]) -> ForcedContinuation:
    """Feeds the forced tokens after a prompt by decode steps, and watches the cache meanwhile."""
    ids = [*prompt, *forced[:-1]]
    logits: list[Tensor] = []
    written: list[Tensor] = []
    rows_lost = 0

    def consume(positions: slice, block: Tensor) -> None:
        nonlocal rows_lost
        [sequence] = job.sequences
        logits.append(block[-1].to("cpu", copy=True))
        written.append(_cached_bytes(scheduler, sequence, positions))
        if positions.stop == len(ids):
            has_changed = torch.cat(written) != _cached_bytes(scheduler, sequence, slice(0, len(ids)))
            rows_lost = int(has_changed.any(dim=1).sum())

    scheduler.clear_cache()
    job = TeacherForcing(ids, len(prompt), consume)
    scheduler.complete([job])
    return ForcedContinuation(checked_finite(torch.stack(logits[-len(forced) :])), rows_lost)


def _cached_bytes(scheduler: Scheduler, sequence: PagedSequence, positions: slice) -> Tensor:
    """The bytes that all layers cache for each position, with zeros where a sliding window will free the page."""
    own_row = slice(sequence.index, sequence.index + 1)
    parts = []
    for pool in scheduler.decoder.cache.pools:
        freed = max(0, pool.first_page_read(sequence.final_length - 1) * PAGE_POSITIONS - positions.start)
        for cache in pool.caches.values():
            for tensor in cache.gather(own_row, positions.start, positions.stop):
                by_position = tensor[0].transpose(0, 1)
                copy = by_position.new_empty(by_position.shape).copy_(by_position)
                part = copy.flatten(1).view(torch.uint8)
                part[:freed] = 0
                parts.append(part)
            if cache.index:
                each = torch.arange(positions.start, positions.stop, device=cache.keys.device)
                written = cache.index.written_at(*cache.locate(torch.full_like(each, sequence.index), each))
                parts += [tensor.contiguous().view(torch.uint8) for tensor in written]
    return torch.cat(parts, dim=1)


@dataclass(frozen=True)
class CaseResult:
    """How closely a model followed its reference after one prompt."""

    prompt_tokens: int
    mean_kl: float
    mean_kl_error: float
    least_cosine: float
    largest_error: float
    argmax_mismatches: int
    greedy_identical: bool
    # Whether the captured decode loop, with any selected head, chose the best token of the model's own full logits.
    sampler_agrees: bool
    cache_rows_lost: int
    steps: list[Decision]


def _prompt_tokens(name: str, architecture: Architecture) -> int:
    """The length of the named prompt. The long one makes any indexer leave out a third of the positions."""
    if name != "long":
        return PROMPT_TOKENS[name]
    attentions = [layer.mixer for layer in architecture.layers if isinstance(layer.mixer, AttentionSpec)]
    budget = max((spec.indexer.budget for spec in attentions if spec.indexer), default=0)
    return max(PROMPT_TOKENS[name], budget * 3 // 2)


def run_case(name: str, subject: Scheduler, reference: Scheduler, text: Sequence[int], context: int) -> CaseResult:
    """Compares the subject with the reference on the named prompt.

    Both are teacher-forced along the reference's greedy continuation, and the subject also generates on its own.
    """
    steps = min(STEPS, context // 2)
    prompt = list(islice(cycle(text), min(_prompt_tokens(name, subject.network.architecture), context - steps)))
    if name == "growing":
        subject = Scheduler(subject.network, replace(subject.options, saves_memory=True))
    expected_tokens = greedy_tokens(reference, prompt, steps)
    tokens = greedy_tokens(subject, prompt, steps)
    expected = forced_continuation(reference, prompt, expected_tokens).logits
    logits, rows_lost = forced_continuation(subject, prompt, expected_tokens)

    best = logits.argmax(dim=1).tolist()
    # Up to and including its first other token, the subject's own run has had the forced history.
    same_history = next((step for step in range(steps) if tokens[step] != expected_tokens[step]), steps) + 1
    return CaseResult(
        prompt_tokens=len(prompt),
        mean_kl=float(divergences(expected, logits).mean()),
        mean_kl_error=error_of_mean(divergences(expected, logits)),
        least_cosine=least_cosine(expected, logits),
        largest_error=float((logits - expected).abs().max()),
        argmax_mismatches=sum(own != wanted for own, wanted in zip(best, expected_tokens, strict=True)),
        greedy_identical=tokens == expected_tokens,
        sampler_agrees=tokens[:same_history] == best[:same_history],
        cache_rows_lost=rows_lost,
        steps=decisions(expected, logits),
    )
