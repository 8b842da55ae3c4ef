"""From a user's prompt and settings to a Request, with the defaults that the model's folder gives."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.files import read_json
from orbitquant.kernels.scoring import MAX_END_IDS
from orbitquant.runtime.engine.request import Request, Sampling, check_choice, check_integer
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.text.tokenizer import Messages, StopFilter, Tokenizer

Prompt = str | Messages | Sequence[int] | Tensor

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_MOST_CHARACTERS_PER_TOKEN = 128  # Lets a hopeless prompt be refused without tokenizing it.


@dataclass(frozen=True)
class Settings:
    """The keywords of `generate`; docs/reference.md describes them. None takes the model's default."""

    max_new_tokens: int = 256
    seed: int | None = None
    generator: torch.Generator | None = None
    draw: str = "philox"
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    negative_prompt: Prompt | None = None
    cfg_scale: float = 1.0
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    capture_sampling: bool = True

    def __post_init__(self) -> None:
        check_integer("max_new_tokens", self.max_new_tokens, 1)
        check_choice("draw", self.draw, ("philox", "torch"))
        self.sampling({})
        StopFilter(self.stop)
        if self.seed is not None:
            check_integer("seed", self.seed, 0, 2**64 - 1)
        if self.generator is not None and (self.seed is not None or not isinstance(self.generator, torch.Generator)):
            raise InputError("give either a seed or a torch.Generator.")
        if self.cfg_scale != 1 and self.negative_prompt is None:
            raise InputError(f"cfg_scale is {self.cfg_scale}, but there is no negative prompt. Give one.")

    def sampling(self, defaults: Mapping[str, Any]) -> Sampling:
        given = {key: value for key in _SAMPLING_KEYS if (value := getattr(self, key)) is not None}
        return Sampling(**{**defaults, **given}, cfg_scale=self.cfg_scale)


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])


class Prompter:
    """Knows a model's tokenizer, end ids and default sampling."""

    def __init__(self, folder: ModelFolder) -> None:
        self.tokenizer = Tokenizer.find(folder.path)
        self._vocabulary = folder.architecture.vocabulary
        path = folder.path / "generation_config.json"
        generation = read_json(path) if path.is_file() else {}

        self._defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
        if generation.get("do_sample") is False:
            self._defaults["temperature"] = 0.0
        listed = (
            c.get("eos_token_id") for c in (generation, folder.settings, folder.settings.get("text_config") or {})
        )
        ends = [end for ids in listed if ids is not None for end in (ids if isinstance(ids, list) else [ids])]
        if not all(isinstance(end, int) for end in ends) or len(set(ends)) > MAX_END_IDS:
            raise InputError(f"eos_token_id is {ends!r}; it must be at most {MAX_END_IDS} ids. Correct the config.")
        self.end_ids = sorted({end for end in ends if 0 <= end < self._vocabulary})

    @property
    def text_ids(self) -> range:
        """A head may be padded with rows that have no token."""
        return range(min(self._vocabulary, self.tokenizer.size if self.tokenizer else self._vocabulary))

    def encode(self, prompt: Prompt, most: int, name: str = "the prompt") -> list[int]:
        ids = prompt.tolist() if isinstance(prompt, Tensor | np.ndarray) else prompt
        if isinstance(prompt, str) or is_chat(prompt):
            ids = self._tokenize(prompt, most, name)
        if not isinstance(ids, Sequence) or not ids:
            raise InputError(f"{name} is empty, or is neither text, a list of messages nor a list of token ids.")
        if len(ids) > most:
            raise InputError(
                f"{name} has {len(ids)} tokens, but max_length leaves room for {most}. "
                "Shorten it, or load the model with a larger max_length."
            )
        for token in ids:
            if not isinstance(token, numbers.Integral) or not 0 <= int(token) < self._vocabulary:
                raise InputError(f"{name} holds {token!r}, but token ids run from 0 to {self._vocabulary - 1}.")
        return list(map(int, ids))  # type: ignore[arg-type]

    def _tokenize(self, prompt: Any, most: int, name: str) -> list[int]:
        if self.tokenizer is None:
            raise InputError("this model's folder has no tokenizer. Add its tokenizer files, or pass token ids.")
        text = prompt if isinstance(prompt, str) else self.tokenizer.render(prompt)
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * most:
            raise InputError(f"{name} has {len(text)} characters, but max_length leaves room for {most} tokens.")
        return self.tokenizer.encode(text) if isinstance(prompt, str) else self.tokenizer.encode_rendered(text)

    def request(self, prompt: Prompt, settings: Settings, max_length: int) -> Request:
        """Without its random key, which is drawn only once nothing can be refused."""
        if settings.stop and self.tokenizer is None:
            raise InputError("stop strings need a tokenizer, and this model's folder has none. Leave them out.")
        ids, negative = self.encode(prompt, max_length - 1), None
        if settings.negative_prompt is not None and settings.cfg_scale != 1:
            negative = self.encode(settings.negative_prompt, max_length - 1, "the negative prompt")
        return Request(
            ids,
            settings.sampling(self._defaults),
            max_tokens=min(settings.max_new_tokens, max_length - max(len(ids), len(negative or ()))),
            allowed=self.text_ids,
            end_ids=() if settings.ignore_eos else self.end_ids,
            negative_prompt=negative,
        )
