"""How a song is sampled and solved: YuE2's generation config."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.song.protocol import CONTEXT, VERSION
from orbitquant.runtime.support.checks import check_choice, check_integer, check_number

_FIXED = {"ode_method": "midpoint", "context": CONTEXT, "version": VERSION}


def check_keys(name: str, given: object, known: Collection[str]) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise InputError(f"{name} must be an object, not {type(given).__name__}.")
    for key in given:
        if key not in known:
            raise InputError(f"{name} has the unknown key {key!r}. Its keys are {', '.join(known)}.")
    return given


@dataclass(frozen=True)
class StageSampling:
    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float
    penalty_window: int
    min_tokens: int
    max_tokens: int

    def updated(self, name: str, changes: object) -> "StageSampling":
        """A checked copy with the fields that `changes` gives, if any. Error messages call it `name`."""
        own = asdict(self)
        new = own | dict(check_keys(name, {} if changes is None else changes, own))
        check_number(f"{name}.temperature", new["temperature"], 0, 5)
        check_number(f"{name}.top_p", new["top_p"], 0, 1, above=True)
        check_integer(f"{name}.top_k", new["top_k"], 1)
        check_number(f"{name}.repetition_penalty", new["repetition_penalty"], 1e-6, 1e6)
        check_integer(f"{name}.penalty_window", new["penalty_window"], 1, 100)
        check_integer(f"{name}.min_tokens", new["min_tokens"], 0)
        check_integer(f"{name}.max_tokens", new["max_tokens"], 1)
        if new["min_tokens"] > new["max_tokens"]:
            raise InputError(
                f"{name}.min_tokens is {new['min_tokens']}, above {name}.max_tokens of {new['max_tokens']}. Set both."
            )
        # The casts turn NumPy scalars into Python's own numbers.
        return StageSampling(**{key: type(own[key])(value) for key, value in new.items()})


@dataclass(frozen=True)
class GenerationConfig:
    abc: StageSampling = StageSampling(0.7, 0.9, 30, 1.005, 100, 32, 4096)
    semantic: StageSampling = StageSampling(1.0, 0.95, 100, 1.2, 50, 200, 9000)
    ode_steps: int = 32

    def updated(self, keys: Mapping[str, Any]) -> "GenerationConfig":
        check_keys("the generation config", keys, self.as_json())
        for key, only in _FIXED.items():
            check_choice(key, keys.get(key, only), (only,))
        check_integer("ode_steps", steps := keys.get("ode_steps", self.ode_steps), 1)
        abc, semantic = (
            self.abc.updated("abc", keys.get("abc")),
            self.semantic.updated("semantic", keys.get("semantic")),
        )
        return replace(self, abc=abc, semantic=semantic, ode_steps=int(steps))

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | _FIXED


DEFAULT_CONFIG = GenerationConfig()
