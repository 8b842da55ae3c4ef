"""Calibration text: what the model itself writes, or the user's own."""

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
    sequences: int
    length: int
    seed: int = 0

    def within(self, context: int) -> "Budget":
        return replace(self, length=min(self.length, context))


BUDGETS = {"quick": Budget(8, 128), "full": Budget(32, 256)}


def sample_text(draft: Network, prompter: Prompter, budget: Budget) -> list[list[int]]:
    """Samples calibration sequences from the draft model.

    Half open as a chat and half with a random token, since a model depends strongly on how a text begins.
    """
    generator, tokenizer = torch.Generator().manual_seed(budget.seed), prompter.tokenizer
    start, chat = (tokenizer.start_ids, tokenizer.chat_opening()[: budget.length // 2]) if tokenizer else ([], [])
    requests = []
    for index in range(budget.sequences):
        token = int(torch.randint(len(prompter.text_ids), (), generator=generator))
        prompt = chat if chat and index % 2 else [*start, token][: budget.length - 1]
        new_tokens = budget.length - len(prompt)
        requests.append(Request(prompt, _UNFILTERED, new_tokens, prompter.text_ids, key=draw_key(generator)))
    return complete(draft, requests)


def complete(network: Network, requests: Sequence[Request]) -> list[list[int]]:
    """Runs the requests, and returns each prompt followed by its continuation."""
    with progress("Sampling the model's own text", len(requests)) as advance:
        generations = [Generation(request, on_end=lambda _: advance(1)) for request in requests]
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
    count = min(budget.sequences, -(-len(ids) // budget.length))
    openings = [tokenizer.start_ids, tokenizer.chat_opening()[: budget.length // 2] or tokenizer.start_ids]
    return [[*openings[i % 2], *ids[i * len(ids) // count :][: budget.length]][: budget.length] for i in range(count)]
