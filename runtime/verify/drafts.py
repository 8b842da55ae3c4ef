"""Measures how many of a draft head's or a draft model's tokens hold."""

from collections.abc import Sequence
from dataclasses import dataclass

from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.engine.scheduler import Scheduler
from orbitquant.runtime.support.options import Sampling

_DRAFT_LENGTH = 3
_PROMPTS = 4
_NEW_TOKENS = 64
_SAMPLING = Sampling(temperature=0.7, top_k=40, top_p=0.95)  # Greedy text tends to loop, which is easy to draft.


@dataclass(frozen=True)
class DraftScore:
    """The outcome of drafts of three tokens. A token is checked only if those before it have held."""

    drafter: str
    checked: int
    held: int
    share: float


def score_drafts(scheduler: Scheduler, windows: Sequence[Sequence[int]], allowed: range) -> DraftScore | None:
    """Has a model continue the first halves of some windows of text, with drafts in every step. None if it has none."""
    speculator = scheduler.step_queue.speculator
    head = scheduler.network.draft_head
    if speculator is None or not (head or speculator.draft_model):
        return None
    speculator.fixed_length = _DRAFT_LENGTH
    checked = 0
    held = 0
    for key, window in enumerate(windows[:_PROMPTS]):
        prompt = window[: (len(window) + 1) // 2]
        new_tokens = min(_NEW_TOKENS, scheduler.network.max_length - len(prompt))
        generation = Generation(Request(prompt, _SAMPLING, new_tokens, allowed, key=key))
        scheduler.complete([generation])
        checked += generation.drafts_checked
        held += generation.drafts_held
    speculator.fixed_length = None

    if speculator.draft_model:
        drafter = "the draft model"
    else:
        drafter = "the MTP layer" if head and head.spec.has_cache else "the assistant"
    return DraftScore(drafter, checked, held, held / max(1, checked))
