"""Calibration text: what the model itself writes, or the user's own."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from orbitquant.errors import InputError
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.options import EngineOptions
from orbitquant.runtime.engine.request import Request, draw_key
from orbitquant.runtime.engine.scheduler import Scheduler
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.support.options import Sampling
from orbitquant.runtime.support.progress import progress
from orbitquant.runtime.text.prompts import Prompter

_UNFILTERED = Sampling(temperature=1.0, top_k=0, top_p=1.0)
_LEAST_OWN_TOKENS = 256


@dataclass(frozen=True)
class Budget:
    """How much text a calibration uses: so many sequences of so many tokens."""

    sequences: int
    length: int
    seed: int = 0

    def within(self, context: int) -> "Budget":
        """The same, with sequences that fit a model's context."""
        return replace(self, length=min(self.length, context))


BUDGETS = {"quick": Budget(8, 128), "full": Budget(32, 256)}


def sample_text(network: Network, prompter: Prompter, budget: Budget) -> list[list[int]]:
    """Has a network write calibration sequences.

    Half open as a chat and half with a random token, since a model depends strongly on how a text begins.
    """
    start_ids: list[int] = []
    chat_opening: list[int] = []
    if prompter.tokenizer:
        start_ids = prompter.tokenizer.start_ids
        chat_opening = prompter.tokenizer.chat_opening()[: budget.length // 2]
    generator = torch.Generator().manual_seed(budget.seed)
    requests = []
    for index in range(budget.sequences):
        token = int(torch.randint(len(prompter.text_ids), (), generator=generator))
        prompt = [*start_ids, token][: budget.length - 1]
        if chat_opening and index % 2:
            prompt = chat_opening
        new_tokens = budget.length - len(prompt)
        requests.append(Request(prompt, _UNFILTERED, new_tokens, prompter.text_ids, key=draw_key(generator)))
    return complete(network, requests)


def complete(network: Network, requests: Sequence[Request]) -> list[list[int]]:
    """Runs the requests, and returns each prompt followed by its continuation."""
    with progress("Sampling the model's own text", sum(request.max_tokens for request in requests)) as advance:
        counted: Counter[Generation] = Counter()

        def count(generation: Generation) -> None:
            tokens = generation.request.max_tokens if generation.finished else len(generation.tokens)
            advance(tokens - counted[generation])
            counted[generation] = tokens

        generations = [Generation(request, on_token=count, on_end=count) for request in requests]
        Scheduler(network, EngineOptions(network.backend.dtype)).complete(generations)
    return [[*generation.request.prompt, *generation.tokens] for generation in generations]


def split_text(text: str, prompter: Prompter, budget: Budget) -> list[list[int]]:
    """Cuts evenly spread windows from the user's text. With a chat template, every other one opens as a chat turn."""
    tokenizer = prompter.tokenizer
    if tokenizer is None:
        raise InputError("a calibration file needs a tokenizer, and this model's folder has none. Leave it out.")
    ids = tokenizer.encode_rendered(text)
    if len(ids) < _LEAST_OWN_TOKENS:
        raise InputError(f"the calibration file has {len(ids)} tokens. Give {_LEAST_OWN_TOKENS} at the very least.")
    count = min(budget.sequences, math.ceil(len(ids) / budget.length))
    chat_opening = tokenizer.chat_opening()[: budget.length // 2]
    sequences = []
    for index in range(count):
        opening = chat_opening if chat_opening and index % 2 else tokenizer.start_ids
        begin = index * len(ids) // count
        window = ids[begin : begin + budget.length]
        sequences.append([*opening, *window][: budget.length])
    return sequences
