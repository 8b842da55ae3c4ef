"""Text to ids, and ids back to text as they arrive."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orbitquant.errors import InputError, one_line
from orbitquant.runtime.support.checks import check_stop_strings, check_text
from orbitquant.runtime.support.options import Messages

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_CONTEXT_IDS = 4  # A character spans at most four byte tokens.


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        try:
            self._inner: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Each tokenizer library has errors of its own.
            raise InputError(f"the tokenizer in {folder} does not load ({one_line(error)}). Replace it.") from error
        self.size = len(self._inner)

    @classmethod
    def find(cls, folder: Path) -> "Tokenizer | None":
        return cls(folder) if any((folder / name).is_file() for name in _TOKENIZER_FILES) else None

    @property
    def has_template(self) -> bool:
        return bool(self._inner.chat_template)

    @property
    def start_ids(self) -> list[int]:
        """The ids that the tokenizer puts before every raw text: its BOS, or none."""
        return [token for token in self.encode("a")[:1] if token == self._inner.bos_token_id]

    def chat_opening(self) -> list[int]:
        """The ids that the chat template puts before a user's first words."""
        if not self.has_template:
            return []
        return self.encode_rendered(self.render([{"role": "user", "content": "\ue000"}]).partition("\ue000")[0])

    def encode(self, text: str) -> list[int]:
        """Tokenizes raw text, with the special tokens that the tokenizer adds. An empty text gives any BOS token."""
        ids: list[int] = self._inner(check_text("the prompt", text), verbose=False)["input_ids"]
        return ids or [start for start in [self._inner.bos_token_id] if start is not None]

    def render(self, messages: Messages) -> str:
        """The conversation as the chat template writes it, up to the start of the reply."""
        if not self.has_template:
            raise InputError("this model has no chat template. Give it a raw prompt instead of messages.")
        for number, message in enumerate(messages, 1):
            if not isinstance(message, Mapping):
                raise InputError(f"message {number} must be a mapping with a role and a content.")
            if isinstance(message.get("content"), list):
                raise InputError(f"message {number} has parts, as vision or audio input does. Only a string is read.")
            for key in ("role", "content"):
                check_text(f"the {key} of message {number}", message.get(key))
        try:
            return str(self._inner.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False))
        except Exception as error:  # A template can raise any type of error.
            raise InputError(f"the chat template refuses these messages ({one_line(error)}). Change them.") from error

    def encode_rendered(self, text: str) -> list[int]:
        """Tokenizes text without adding special tokens, since a chat template writes its own."""
        ids: list[int] = self._inner(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False))


class Detokenizer:
    """Decodes ids one at a time, into pieces that join to the same text as decoding them all at once.

    A token's text depends on its neighbours (a leading space, half a character), so new ids are decoded after
    those of the previous piece, and wait while they end in the middle of a character.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        """`context` is a prompt that the text continues."""
        self._decode = tokenizer.decode
        self._shown = list(context[-_CONTEXT_IDS:])
        if self._decode(self._shown).endswith("\ufffd"):
            self._shown = []
        self._waiting: list[int] = []

    def push(self, token: int) -> str:
        self._waiting.append(token)
        piece = self.flush()
        if not piece or piece.endswith("\ufffd"):
            return ""
        self._shown, self._waiting = self._waiting, []
        return piece

    def flush(self) -> str:
        return self._decode(self._shown + self._waiting)[len(self._decode(self._shown)) :]


class StopFilter:
    """Holds text back for as long as it could be the start of a stop string."""

    def __init__(self, stops: str | Sequence[str] | None) -> None:
        self.stops = check_stop_strings("stop", stops)
        self.stopped = False
        self.held = ""

    def push(self, piece: str) -> str:
        text = self.held + piece
        if found := [index for stop in self.stops if (index := text.find(stop)) >= 0]:
            self.stopped, self.held = True, ""
            return text[: min(found)]
        openings = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self.stops))
        safe = next(openings, len(text))
        self.held = text[safe:]
        return text[:safe]
