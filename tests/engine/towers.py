"""A tower that needs no weights, and prompts with its images."""

from concurrent.futures import Future
from dataclasses import replace

import torch

from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.prompt import EmbeddingSpan
from orbitquant.runtime.support.options import Settings


class RandomTower:
    """An image is a seed. With `holds`, a result comes only once `finish` is called."""

    working_bytes = 0
    borrowed_memory = None

    def __init__(self, model, *, parts=1, holds=False):
        self.shape = (parts, 1200, model.network.architecture.width)
        self.holds = holds
        self.asked = []
        model.network.tower = self

    def embed(self, image, partition):
        self.asked.append((image, Future()))
        if not self.holds:
            self.finish()
        return self.asked[-1][1]

    def finish(self):
        for image, future in self.asked:
            if not future.done():
                future.set_result(torch.randn(self.shape, generator=torch.Generator().manual_seed(image)))

    def close(self):
        pass


def picture(seed, start, length, **fields):
    return EmbeddingSpan(start, length, bytes([seed]), image=seed, **fields)


def seeing(model, ids, spans, **settings):
    """A job that continues some ids with these spans. It is not submitted."""
    request = model.begin_reply(ids, Settings(**dict(seed=1, max_new_tokens=12, ignore_eos=True) | settings)).request
    return Generation(replace(request, spans=spans))
