"""What the engine is asked to generate, in token ids."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from orbitquant.errors import InputError
from orbitquant.kernels.candidates import CANDIDATE_TILES, CANDIDATES_PER_KEPT_TOKEN
from orbitquant.runtime.engine.constraint import Constraint
from orbitquant.runtime.engine.prompt import EmbeddingSpan, Prompt
from orbitquant.runtime.support.options import Sampling


@dataclass(frozen=True)
class Request:
    """A prompt, with all that decides which tokens follow it."""

    prompt: Sequence[int]
    sampling: Sampling
    max_tokens: int  # The end id counts. With the longer prompt, at most the network's max_length.
    allowed: range  # The ids that it may draw, besides its end ids.
    end_ids: Sequence[int] = ()
    min_tokens: int = 0
    negative_prompt: Sequence[int] | None = None  # Given exactly when there is guidance.
    cfg_scale: float = 1.0
    # With 0, each id of the prompt and the output is penalized once. Otherwise each occurrence is, within the last so
    # many tokens of the output.
    penalty_window: int = 0
    least_kept: int = 1  # Top-p keeps at least so many tokens.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    biases: Mapping[int, float] = field(default_factory=dict)  # Added to the logits of these ids.
    constraint: Callable[[], Constraint] | None = None  # Makes one that stands at the start of a reply.
    logprobs: int | None = None  # How many alternatives to report beside each token's log-probability.
    key: int = 0  # Philox's, 64 bits.
    generator: torch.Generator | None = None  # Makes every draw, in place of Philox. Such a request runs alone.
    capture_sampling: bool = True
    reuses_cache: bool = True  # Whether it may start from what earlier requests left in the cache.
    partition: bytes = b""  # Cached prompts are shared only among requests with the same partition.
    spans: Sequence[EmbeddingSpan] = ()  # Within `prompt`.
    branch_points: Sequence[int] = ()  # The lengths at which later prompts are expected to part from `prompt`.

    @property
    def prompts(self) -> list[Prompt]:
        """The Prompt of each of its sequences: its own, and under guidance the negative one."""
        prompts = [Prompt(self.prompt, self.spans, self.partition, self.branch_points)]
        if self.negative_prompt is not None:
            prompts.append(Prompt(self.negative_prompt, partition=self.partition))
        return prompts

    @property
    def id_range(self) -> range:
        """The shortest range that holds every id that it can draw."""
        return range(min([self.allowed.start, *self.end_ids]), max([self.allowed[-1], *self.end_ids]) + 1)

    @property
    def keeps_few(self) -> bool:
        """Whether its filters keep so few tokens that the selected head can serve it."""
        values = self.sampling.sampling_values()
        is_greedy = values["temperature"] == 0
        has_small_top_k = 0 < values["top_k"] <= CANDIDATE_TILES // CANDIDATES_PER_KEPT_TOKEN
        return (is_greedy or has_small_top_k) and self.logprobs is None

    def drawing_from(self, generator: torch.Generator, draw: str, device: torch.device) -> "Request":
        """The request with its randomness: a Philox key from the generator, or under draw="torch" the generator."""
        if draw == "philox":
            return replace(self, key=draw_key(generator))
        if generator.device.type != device.type:
            raise InputError(
                f"draw='torch' needs a generator on {device}, not {generator.device}. Pass a seed instead."
            )
        if self.sampling.temperature == 0:  # It needs no noise, and so need not run alone.
            return self
        return replace(self, generator=generator)


def seeded_generator(seed: int | None, draw: str, device: torch.device) -> tuple[torch.Generator, int]:
    """A fresh generator and its seed, which comes from the system if none is given.

    A Philox key is always drawn on the CPU, so that a seed means the same on every device.
    """
    seed = secrets.randbits(32) if seed is None else int(seed)
    return torch.Generator(device if draw == "torch" else "cpu").manual_seed(seed), seed


def draw_key(generator: torch.Generator) -> int:
    """A 64-bit Philox key. Drawing it is a request's only use of the generator."""
    low, high = torch.randint(0, 2**32, (2,), generator=generator, device=generator.device).tolist()
    # A CPU generator's numbers depend only on the low half of its seed.
    unused_seed_bits = generator.initial_seed() >> 32 if generator.device.type == "cpu" else 0
    return int(high << 32 | low) ^ unused_seed_bits
