"""What an MTP layer gains at a rate of acceptance that is constructed, on random weights of a real shape.

The layers add next to nothing to a token's embedding, and the head maps that to the next token of a fixed walk. The MTP
layer passes only half of the embedding's channels on, so it is wrong after each token that lies in the other half.
"""

import copy
import time
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from benchmarks import harness, models
from orbitquant.formats.checkpoint import Linear
from orbitquant.method.rounding import round_to_int8
from orbitquant.method.weights import Weight
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.engine.scheduler import Scheduler
from orbitquant.runtime.families import describe
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.support.options import DEFAULT_BITS, LoadOptions, Sampling

PLAIN = "plain"
_SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.8)
_MUTED = 1e-4  # The factor on all that a layer adds to the residual stream.


@dataclass(frozen=True)
class Walk:
    """A text in which no token comes twice, so that the lookup drafts nothing."""

    ids: Tensor
    is_easy: Tensor  # For each token, whether the MTP layer guesses the next.


class ConstructedCheckpoint(models.RandomCheckpoint):
    """Random weights, except for the few that make a model and its MTP layer follow some walks."""

    def __init__(self, architecture: Architecture, walks: list[Walk]) -> None:
        super().__init__(architecture, "w4a8", DEFAULT_BITS)
        assert architecture.draft_head
        self._width = architecture.width
        self._fusion = architecture.draft_head.fusion.linears[0]
        ids = torch.cat([walk.ids for walk in walks])
        is_easy = torch.cat([walk.is_easy for walk in walks])
        self._is_passed_on = torch.arange(self._width) < self._width // 2
        self._vectors = torch.randn(len(ids), self._width) * (is_easy[:, None] == self._is_passed_on) / self._width**0.5
        self._planted_rows = {architecture.embedding: ids, architecture.head.linears[0]: ids.roll(-1)}

    def weight(self, linear: Linear) -> Weight:
        if linear == self._fusion:
            half_of_the_embedding = torch.eye(self._width, 2 * self._width) * self._is_passed_on[:, None]
            return round_to_int8(half_of_the_embedding, self.bases[linear.inputs])
        weight = super().weight(linear)
        assert weight.scales is not None
        if linear in self._planted_rows:
            planted = round_to_int8(self._vectors, self.bases[linear.inputs])
            assert planted.scales is not None
            weight.data[self._planted_rows[linear]] = planted.data
            weight.scales[self._planted_rows[linear]] = planted.scales
        elif linear.name.endswith(("o_proj", "out_proj", "down_proj")):
            weight.scales.mul_(_MUTED)
        return weight


def draw_walks(cases: dict[str, tuple[float, int]], length: int) -> dict[str, Walk]:
    """A walk for each share of right guesses and number of ids to draw from. No two have a token in common."""
    walks = {}
    taken = torch.empty(0, dtype=torch.int64)
    for name, (share, id_count) in cases.items():
        ids = torch.randperm(id_count)
        ids = ids[~torch.isin(ids, taken)][:length]
        taken = torch.cat([taken, ids])
        walks[name] = Walk(ids, is_easy=torch.randperm(length) < share * length)
    return walks


def follow(scheduler: Scheduler, walk: Walk) -> harness.Figures:
    """Generates a walk from its first token, and times that from the second on."""
    first, *expected = walk.ids.tolist()
    times: list[float] = []
    request = Request([first], _SAMPLING, len(expected), range(scheduler.network.architecture.vocabulary))
    generation = Generation(request, on_token=lambda _: times.append(time.perf_counter()))
    scheduler.complete([generation])
    if generation.tokens != expected:
        raise RuntimeError("the model has left its walk.")
    return {
        "tokens/s": (len(times) - 1) / (times[-1] - times[0]),
        "tokens a step": (len(times) - 1) / generation.step_count,
        "drafts held": generation.drafts_held / max(1, generation.drafts_checked),
    }


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--model", default="qwen3.5-4b", help="a shape that has an MTP layer")
    flags.add_argument("--new", type=int, default=128, help="tokens of a reply")
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)

    # A tied table would have to serve two ends. Untying it changes nothing that a step reads.
    settings = models.SHAPES[arguments.model] | {"tie_word_embeddings": False}
    architecture = describe(settings)
    vocabulary = architecture.vocabulary
    cases = {
        "right 3 times in 4, the first 3/8 of the ids": (0.75, vocabulary * 3 // 8),
        "right 3 times in 4, all ids": (0.75, vocabulary),
        "never right, all ids": (0.0, vocabulary),
    }
    torch.manual_seed(0)
    walks = draw_walks(cases, arguments.new + 1)
    options = LoadOptions(kv="int8", backend=backend, max_length=arguments.new + 1, prompt_cache=False)
    checkpoint = ConstructedCheckpoint(architecture, list(walks.values()))
    model = models.load_checkpoint(arguments.model, settings, checkpoint, options)
    without_head = copy.copy(model.network)
    without_head.draft_head = None
    plain = Scheduler(without_head, replace(model.scheduler.options, speculation=False))

    # Each case has a scheduler of its own, since that remembers how well the head drafts.
    field = {name: partial(follow, Scheduler(model.network, model.scheduler.options), walks[name]) for name in cases}
    field[PLAIN] = partial(follow, plain, next(iter(walks.values())))
    results = harness.interleaved(field, arguments.runs)
    plain_speed = results[PLAIN]["tokens/s"]
    rows = [{"head": name, **figures, "speed": figures["tokens/s"] / plain_speed} for name, figures in results.items()]
    report.table("Draft heads", rows)
    report.finish()


if __name__ == "__main__":
    main()
