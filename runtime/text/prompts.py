"""Turns a user's prompt and settings into a Request, with the defaults that the model's folder gives."""

from collections.abc import Mapping
from typing import Any

from orbitquant.errors import ContextLengthError, InputError
from orbitquant.files import read_json
from orbitquant.kernels.scoring import MAX_END_IDS
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.store.loaded_model import checked_ids
from orbitquant.runtime.support.options import Prompt, Sampling, Settings
from orbitquant.runtime.text.tokenizer import Tokenizer

_MOST_CHARACTERS_PER_TOKEN = 128  # Lets a hopeless prompt be refused without tokenizing it.


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])


class Prompter:
    """Builds requests from a model's tokenizer, end ids and default sampling settings."""

    def __init__(self, folder: ModelFolder) -> None:
        self.tokenizer = Tokenizer.find(folder.path)
        self.vocabulary = folder.architecture.vocabulary
        path = folder.path / "generation_config.json"
        generation = read_json(path) if path.is_file() else {}

        self._defaults = {key: generation.get(key) for key, _ in Sampling.declarations()}
        if generation.get("do_sample") is False:
            self._defaults["temperature"] = 0.0
        listed = (
            c.get("eos_token_id") for c in (generation, folder.settings, folder.settings.get("text_config") or {})
        )
        ends = [end for ids in listed if ids is not None for end in (ids if isinstance(ids, list) else [ids])]
        if not all(isinstance(end, int) for end in ends) or len(set(ends)) > MAX_END_IDS:
            raise InputError(f"eos_token_id is {ends!r}; it must be at most {MAX_END_IDS} ids. Correct the config.")
        self.end_ids = sorted({end for end in ends if 0 <= end < self.vocabulary})

    @property
    def text_ids(self) -> range:
        """The ids that have a token. The head may be padded with further rows that have none."""
        return range(min(self.vocabulary, self.tokenizer.size if self.tokenizer else self.vocabulary))

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError("this model's folder has no tokenizer. Add its tokenizer files, or pass token ids.")
        return self.tokenizer

    def encode(self, prompt: Prompt, most: int, name: str = "the prompt") -> list[int]:
        """The ids of a text, of a chat up to its reply, or of a list of ids: from one to `most` of them."""
        if isinstance(prompt, str) or is_chat(prompt):
            prompt = self.tokenize(prompt, most, name)
        return checked_ids(prompt, self.vocabulary, most, name)

    def tokenize(self, prompt: Any, most: int, name: str) -> list[int]:
        """The ids of a text or a chat. One that cannot possibly fit in `most` tokens is refused unread."""
        tokenizer = self.require_tokenizer()
        text = prompt if isinstance(prompt, str) else tokenizer.render(prompt)
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * most:
            raise ContextLengthError(f"{name} has {len(text)} characters, but there is room for {most} tokens.")
        return tokenizer.encode(text) if isinstance(prompt, str) else tokenizer.encode_rendered(text)

    def request(self, prompt: Prompt, settings: Settings, max_length: int) -> Request:
        """Checks a prompt and its settings, and builds the Request.

        The random key is left out, so that it is only drawn once the request can no longer be refused.
        """
        if settings.stop and self.tokenizer is None:
            raise InputError("stop strings need a tokenizer, and this model's folder has none. Leave them out.")
        ids, negative = self.encode(prompt, max_length - 1), None
        if settings.negative_prompt is not None and settings.cfg_scale != 1:
            negative = self.encode(settings.negative_prompt, max_length - 1, "the negative prompt")
        return Request(
            ids,
            Sampling(**settings.sampling_values(self._defaults)),
            max_tokens=min(settings.max_new_tokens, max_length - max(len(ids), len(negative or ()))),
            allowed=self.text_ids,
            end_ids=() if settings.ignore_eos else self.end_ids,
            negative_prompt=negative,
            cfg_scale=settings.cfg_scale,
            capture_sampling=settings.capture_sampling,
        )
