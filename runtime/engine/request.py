"""What a decoder is asked for, in token ids."""

import math
import numbers
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from orbitquant.errors import InputError
from orbitquant.kernels.candidates import CANDIDATE_TILES, CANDIDATES_PER_KEPT_TOKEN
from orbitquant.kernels.scoring import MAX_END_IDS, SAMPLER, Status

_MOST_COUNT = 2**31 - 1


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; it must be one of {', '.join(map(str, choices))}.")


def check_integer(name: str, value: object, least: int, most: int = _MOST_COUNT) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} is {value!r}; it must be a whole number from {least} to {most}.")


def check_number(name: str, value: object, least: float, most: float, *, above: bool = False) -> None:
    number = value if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (least <= number <= most) or (above and number == least):  # type: ignore[operator]
        lower = f"above {least:g} and at most" if above else f"from {least:g} to"
        raise InputError(f"{name} is {value!r}; it must be a number {lower} {most:g}.")


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.7
    top_k: int = 40  # 0 keeps all.
    top_p: float = 0.95
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    cfg_scale: float = 1.0
    # 0 penalizes each id of prompt and output once. Else each occurrence in the last so many of the output.
    penalty_window: int = 0
    least_kept: int = 1  # By top-p.

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 1e6)
        check_integer("top_k", self.top_k, 0)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        check_number("cfg_scale", self.cfg_scale, 0, 100)

    @property
    def keeps_few(self) -> bool:
        """Whether the selective head can serve it."""
        return self.temperature == 0 or 0 < self.top_k <= CANDIDATE_TILES // CANDIDATES_PER_KEPT_TOKEN


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampling: Sampling
    max_tokens: int  # The end id counts. With the longer prompt, at most the network's max_length.
    allowed: range
    end_ids: Sequence[int] = ()
    min_tokens: int = 0
    negative_prompt: Sequence[int] | None = None  # Given exactly when there is guidance.
    key: int = 0  # Philox's, 64 bits.

    @property
    def prompts(self) -> list[Sequence[int]]:
        """One for each row that it takes."""
        return [self.prompt] if self.negative_prompt is None else [self.prompt, self.negative_prompt]

    @property
    def positions(self) -> int:
        """The most that a row caches: the last token is never fed."""
        return max(map(len, self.prompts)) + self.max_tokens - 1

    @property
    def id_range(self) -> range:
        """Spans every id that it can draw."""
        return range(min([self.allowed.start, *self.end_ids]), max([self.allowed[-1], *self.end_ids]) + 1)

    @property
    def history(self) -> Sequence[int]:
        """What the penalty knows before the first token."""
        return () if self.sampling.penalty_window else self.prompt

    def samplers(self) -> np.ndarray:
        """A record for each row; a partner's stays idle."""
        records, sampling = SAMPLER.zeros(len(self.prompts)), self.sampling
        fields = {
            **{name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p", "min_p")},
            "least_kept": sampling.least_kept,
            "penalty": sampling.repetition_penalty,
            "penalty_window": sampling.penalty_window,
            "history_length": len(self.history),
            "guidance": sampling.cfg_scale,
            "guided": self.negative_prompt is not None,
            "allowed_begin": self.allowed.start,
            "allowed_end": self.allowed.stop,
            "min_tokens": self.min_tokens,
            "max_tokens": self.max_tokens,
            "status": Status.RUNNING,
            "end_ids": [*self.end_ids, *[-1] * (MAX_END_IDS - len(self.end_ids))],
            "key": (self.key & 0xFFFFFFFF, self.key >> 32),
        }
        for name, value in fields.items():
            records[name][0] = value
        return records


def seeded_generator(seed: int | None, device: torch.device) -> tuple[torch.Generator, int]:
    """A fresh generator and its seed, which comes from the system if none is given."""
    seed = secrets.randbits(32) if seed is None else seed
    check_integer("seed", seed, 0, 2**64 - 1)
    return torch.Generator(device).manual_seed(int(seed)), int(seed)


def draw_key(generator: torch.Generator) -> int:
    """A request's only use of the generator when it draws with Philox."""
    low, high = torch.randint(0, 2**32, (2,), generator=generator, device=generator.device).tolist()
    return int(high << 32 | low)
