"""Turns a user's prompt and settings into a Request, with the defaults that the model's folder gives."""

from collections.abc import Mapping
from typing import Any

from orbitquant.errors import ContextLengthError, InputError
from orbitquant.kernels.scoring import MAX_END_IDS
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.store.loaded_model import checked_ids
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.support.options import Messages, Prompt, Settings
from orbitquant.runtime.text.defaults import ModelDefaults
from orbitquant.runtime.text.tokenizer import Tokenizer

_MOST_CHARACTERS_PER_TOKEN = 128  # Lets a hopeless prompt be refused without tokenizing it.


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])


def check_messages(messages: Messages) -> None:
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping):
            raise InputError(f"message {number} must be a mapping with a role and a content.")
        if isinstance(message.get("content"), list):
            raise InputError(f"message {number} has parts, as vision or audio input does. Only a string is read.")
        for key in ("role", "content"):
            check_text(f"the {key} of message {number}", message.get(key))


class Prompter:
    """Builds requests from a model's tokenizer, end ids and default sampling settings."""

    def __init__(self, folder: ModelFolder) -> None:
        self.tokenizer = Tokenizer.find(folder.companions())
        self.vocabulary = folder.architecture.vocabulary
        self.defaults = ModelDefaults(folder)

    def end_ids(self, *, chat: bool) -> list[int]:
        """The configs' end ids, and the tokenizer's, since a fine-tune's configs often keep those of its base."""
        ends = self.defaults.end_ids
        if self.tokenizer:
            ends = [*(self.tokenizer.turn_end_ids if chat else ()), self.tokenizer.inner.eos_token_id, *ends]
        return [end for end in dict.fromkeys(ends) if end in range(self.vocabulary)]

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
        if isinstance(prompt, str):
            text = check_text(name, prompt)
        else:
            check_messages(prompt)
            text = tokenizer.render(prompt)
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * most or tokenizer.surely_exceeds(text, most):
            raise ContextLengthError(
                f"{name} has {len(text)} characters, far more than the {most} tokens that max_length leaves room for. "
                "Shorten it, or load the model with a larger max_length."
            )
        return tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(prompt)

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
            self.defaults.sampling(settings),
            max_tokens=min(settings.max_new_tokens, max_length - max(len(ids), len(negative or ()))),
            allowed=self.text_ids,
            end_ids=() if settings.ignore_eos else self.end_ids(chat=is_chat(prompt))[:MAX_END_IDS],
            negative_prompt=negative,
            cfg_scale=settings.cfg_scale,
            capture_sampling=settings.capture_sampling,
        )
