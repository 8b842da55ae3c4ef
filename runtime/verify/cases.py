"""Prompts that take a model through each part of its decode path, and what is measured on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch
from torch import Tensor

from orbitquant.runtime.engine.decoder import FIRST_CAPACITY, DecodeOptions, Decoder
from orbitquant.runtime.engine.forward import LONGEST_UNCHUNKED_PROMPT, Forward
from orbitquant.runtime.engine.request import Request, Sampling
from orbitquant.runtime.engine.teacher_forcing import checked_finite, forced_logits, logit_blocks
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.verify.metrics import Decision, decisions, divergences, least_cosine

STEPS = 32
PROMPT_TOKENS = {"short": 16, "long": LONGEST_UNCHUNKED_PROMPT + 76, "growing": FIRST_CAPACITY - STEPS // 2}


@dataclass(frozen=True)
class Runner:
    """A network, and the way in which it decodes."""

    network: Network
    options: DecodeOptions

    def logits(self, ids: Sequence[int], prefill: int) -> Tensor:
        return forced_logits(self.network, self.options, ids, prefill)

    def greedy(self, prompt: Sequence[int], steps: int) -> list[int]:
        request = Request(prompt, Sampling(temperature=0), steps, range(self.network.architecture.vocabulary))
        return list(Decoder.for_request(self.network, self.options, request).generate(request))

    def continuation(self, prompt: Sequence[int], forced: Sequence[int]) -> tuple[Tensor, int]:
        """The logits that predict each forced token, and how many cache rows changed after they were written."""
        ids = [*prompt, *forced[:-1]]
        forward = self.options.forward(self.network, 1, len(ids))
        logits, written, done = [], [], 0
        for block in logit_blocks(forward, ids, len(prompt), graph=self.options.graph):
            written.append(_cache_rows(forward, slice(done, done := done + len(block))))
            logits.append(block[-1].to("cpu", copy=True))
        lost = (torch.cat(written) != _cache_rows(forward, slice(len(ids)))).any(dim=1)
        return checked_finite(torch.stack(logits[-len(forced) :])), int(lost.sum())


def _cache_rows(forward: Forward, positions: slice) -> Tensor:
    """The bytes that all layers hold for each position."""
    parts = (tensor[0, :, positions].transpose(0, 1) for cache in forward.caches for tensor in cache.tensors())
    return torch.cat([part.new_empty(part.shape).copy_(part).flatten(1).view(torch.uint8) for part in parts], dim=1)


@dataclass(frozen=True)
class CaseResult:
    prompt_tokens: int
    mean_kl: float
    least_cosine: float
    largest_error: float
    argmax_mismatches: int
    greedy_identical: bool
    sampler_agrees: bool  # The captured loop, selected head and all, chose what the model's own full logits say.
    cache_rows_lost: int
    steps: list[Decision]


def run_case(name: str, subject: Runner, reference: Runner, text: Sequence[int], context: int) -> CaseResult:
    """Both models are forced along the reference's greedy continuation; the subject also generates on its own."""
    steps = min(STEPS, context // 2)
    prompt = list(islice(cycle(text), min(PROMPT_TOKENS[name], context - steps)))
    if name == "growing":
        subject = replace(subject, options=replace(subject.options, grow_cache=True))
    expected_tokens, tokens = reference.greedy(prompt, steps), subject.greedy(prompt, steps)
    expected, _ = reference.continuation(prompt, expected_tokens)
    logits, rows_lost = subject.continuation(prompt, expected_tokens)

    best = logits.argmax(dim=1).tolist()
    same_history = next((step for step in range(steps) if tokens[step] != expected_tokens[step]), steps) + 1
    return CaseResult(
        prompt_tokens=len(prompt),
        mean_kl=float(divergences(expected, logits).mean()),
        least_cosine=least_cosine(expected, logits),
        largest_error=float((logits - expected).abs().max()),
        argmax_mismatches=sum(map(int.__ne__, best, expected_tokens)),
        greedy_identical=tokens == expected_tokens,
        sampler_agrees=tokens[:same_history] == best[:same_history],
        cache_rows_lost=rows_lost,
        steps=decisions(expected, logits),
    )
