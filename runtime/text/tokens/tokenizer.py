"""Text and chats to ids, and ids to text."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

from orbitquant.errors import InputError, one_line
from orbitquant.runtime.store.companions import VOCABULARY_FILES
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.support.options import Messages
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.chat.image_marks import ShownImage
from orbitquant.runtime.text.tokens.tokenizer_files import load_tokenizer, needs_bos

# Unicode's noncharacters, which are set aside for such internal use.
_BREAK = "\ufdd0"  # Put inside a special token's text, so that it is no longer recognized as one.
_PLACEHOLDER = "\ufdd1"
_UNTRUSTED_ROLES = ("user", "tool")
_SLICE_CHARACTERS = 8192  # A long text is counted in slices of this size.
_EXTRA_TOKENS_PER_SLICE = 16  # A cut within a word can add this many at most.
REPLACEMENT_CHARACTER = "\ufffd"  # What bytes decode to if they are no whole character.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class RenderedChat(NamedTuple):
    """A chat as its template has written it."""

    text: str
    is_defused: bool  # Whether it has special tokens that were broken up, to be read as plain text.
    images: Sequence[ShownImage] = ()  # Those whose placeholders the text has, in order.


class Tokenizer:
    """A model's tokenizer and chat template, from its companion files by relative path."""

    def __init__(self, files: Mapping[str, Path], placeholder: str | None = None) -> None:
        """`placeholder` is the token that stands for an image's embeddings. No message's text may give its id."""
        self.inner = load_tokenizer(files)  # Transformers' own.
        self._needs_bos = needs_bos(files)
        self.size = len(self.inner)
        added = self.inner.added_tokens_decoder.items()
        self.special_tokens: dict[int, str] = {index: token.content for index, token in added if token.special}
        self.placeholder_id: int | None = next((index for index, token in added if token.content == placeholder), None)
        self._placeholders = [placeholder] if placeholder else []
        self._known_bytes: dict[int, bytes] = {}

    @classmethod
    def find(cls, files: Mapping[str, Path], placeholder: str | None = None) -> "Tokenizer | None":
        """The tokenizer of these files, or None if they hold no vocabulary."""
        return cls(files, placeholder) if files.keys() & VOCABULARY_FILES else None

    @property
    def has_template(self) -> bool:
        return bool(self.inner.chat_template)

    def require_template(self) -> None:
        """Refuses a chat if the model has no template."""
        if not self.has_template:
            raise InputError("this model has no chat template. Give it a raw prompt instead of messages.")

    @property
    def start_ids(self) -> list[int]:
        """The ids that come before every raw text: the BOS, or none."""
        return [token for token in self.encode("a")[:1] if token == self.inner.bos_token_id]

    @cached_property
    def turn_end_ids(self) -> list[int]:
        """The special token, if any, with which the chat template closes a reply."""
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _PLACEHOLDER}]
        try:
            text = self.render(messages, add_generation_prompt=False)
        except InputError:
            return []
        _, _, closing = text.partition(_PLACEHOLDER)
        return [token for token, special in self.special_tokens.items() if closing.strip().startswith(special)]

    def chat_opening(self) -> list[int]:
        """The ids that the chat template puts before a user's first words."""
        if not self.has_template:
            return []
        text = self.render([{"role": "user", "content": _PLACEHOLDER}])
        opening, _, _ = text.partition(_PLACEHOLDER)
        return self.encode_rendered(opening)

    def encode(self, text: str) -> list[int]:
        """Tokenizes raw text, with the special tokens that the model expects. An empty text gives any BOS token."""
        ids: list[int] = self.inner(check_text("the prompt", text), verbose=False)["input_ids"]
        bos = self.inner.bos_token_id
        if bos is None or (ids and not self._needs_bos):
            return ids
        return [bos, *dropwhile(lambda token: token == bos, ids)]

    def encode_rendered(self, text: str) -> list[int]:
        """Tokenizes text without adding special tokens, since a chat template writes its own."""
        ids: list[int] = self.inner(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    def defuse_chat(
        self, messages: Messages, keywords: Json, markers: Iterable[str] = (), *, in_every_role: bool = False
    ) -> tuple[list[Json], Json]:
        """Makes special tokens plain text in a user's or a tool's words, in tool calls and in template keywords.

        The placeholder and the `markers` of images become plain text in every message, and with `in_every_role` all do.
        """
        image_texts = [*self._placeholders, *markers]
        image_start = _first_characters(image_texts)
        defused = []
        for message in messages:
            if image_texts:
                message = _with_breaks(message, image_start)
            if in_every_role or message["role"] in _UNTRUSTED_ROLES:
                defused.append(_with_breaks(message, self._special_start))
            elif "tool_calls" in message:
                defused.append({**message, "tool_calls": _with_breaks(message["tool_calls"], self._special_start)})
            else:
                defused.append(dict(message))
        return defused, _with_breaks(keywords, self._special_start)

    def encode_chat(self, chat: RenderedChat) -> list[int]:
        """Tokenizes a rendered chat. The special tokens that were defused become the ids of their plain text."""
        if not chat.is_defused:
            return self.encode_rendered(chat.text)
        ids: list[int] = self._break_removing_copy.encode_batch_fast([chat.text], add_special_tokens=False)[0].ids
        return ids

    def render(self, messages: Messages, **keywords: Any) -> str:
        """The conversation as the chat template writes it, by default up to the start of the reply."""
        self.require_template()
        if self._takes_only_parts:
            messages = [_with_parts(message) for message in messages]
        return self._apply_template(messages, keywords)

    def surely_exceeds(self, text: str, most_tokens: int) -> bool:
        """Whether a text has far more tokens than that. It tokenizes no more of the text than it takes to tell."""
        if len(text) <= _SLICE_CHARACTERS or len(text.encode()) <= 4 * most_tokens:
            return False
        least_count = 0
        for begin in range(0, len(text), _SLICE_CHARACTERS):
            ids = self.encode_rendered(text[begin : begin + _SLICE_CHARACTERS])
            least_count += len(ids) - _EXTRA_TOKENS_PER_SLICE
            if least_count > most_tokens:
                return True
        return False

    def decode(self, ids: Sequence[int]) -> str:
        """The text of these ids, without their special tokens."""
        return str(self.inner.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    @cached_property
    def word_ids(self) -> list[int]:
        """Ids that decode to a plain word. After them, a token decodes as it does in the middle of a text."""
        ids = self.encode_rendered("a")
        return ids if self.decode(ids) else [0]

    def token_bytes(self, ids: Iterable[int]) -> list[bytes]:
        """What each token adds in the middle of a text. A special token gives its name, and an id past the last none."""
        ids = list(ids)
        word = self.word_ids
        runs = [[*word, token] if token < self.size else word for token in ids]
        if len(ids) > 1 and hasattr(self.inner, "backend_tokenizer"):  # Far quicker for a whole vocabulary.
            texts = self.inner.backend_tokenizer.decode_batch(runs, skip_special_tokens=True)
        else:
            texts = map(self.decode, runs)
        start = len(self.decode(word))
        pieces = []
        for token, text in zip(ids, texts, strict=True):
            piece = self.special_tokens.get(token, text[start:])
            if REPLACEMENT_CHARACTER in piece:
                pieces.append(self._partial_bytes(token, piece))
            else:
                pieces.append(piece.encode())
        return pieces

    def bytes_of(self, token: int) -> bytes:
        """The bytes that one token adds in the middle of a text. They are remembered."""
        if token not in self._known_bytes:
            [self._known_bytes[token]] = self.token_bytes([token])
        return self._known_bytes[token]

    def whole_text_of(self, token: int) -> str:
        """What a token adds in the middle of a text, or nothing if it holds part of a character."""
        piece = self.bytes_of(token).decode(errors="replace")
        return "" if REPLACEMENT_CHARACTER in piece else piece

    def _partial_bytes(self, token: int, piece: str) -> bytes:
        """The bytes of a token that holds part of a character, read from the way that its vocabulary spells it."""
        spelling = self.inner.convert_ids_to_tokens(token)
        byte_token = _BYTE_TOKEN.fullmatch(spelling)
        if byte_token:
            return bytes.fromhex(byte_token[1])
        alphabet = _byte_alphabet()
        if all(character in alphabet for character in spelling):
            return bytes(alphabet[character] for character in spelling)
        return piece.encode()

    def _apply_template(self, messages: Messages, keywords: Json) -> str:
        try:
            keywords = {"add_generation_prompt": True} | keywords
            return str(self.inner.apply_chat_template(list(messages), tokenize=False, **keywords))
        except Exception as error:  # A template can raise any type of error.
            raise InputError(f"the chat template refuses these messages ({one_line(error)}). Change them.") from error

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Whether the template writes a message's words only if they are in a list of parts, as SmolVLM's first did."""

        def writes_words(message: Mapping[str, Any]) -> bool:
            try:
                return _PLACEHOLDER in self._apply_template([message], {})
            except InputError:
                return False

        question = {"role": "user", "content": _PLACEHOLDER}
        return not writes_words(question) and writes_words(_with_parts(question))

    @cached_property
    def _special_start(self) -> re.Pattern[str]:
        return _first_characters([*self.special_tokens.values(), *self._placeholders])

    @cached_property
    def _break_removing_copy(self) -> Any:
        """A copy of the tokenizer that finds special tokens first, and only then removes the breaks."""
        import tokenizers

        if not hasattr(self.inner, "backend_tokenizer"):
            raise InputError("a message holds a special token, which this tokenizer would obey. Take it out.")
        described = json.loads(self.inner.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        normalizers = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}]
        if described["normalizer"]:
            normalizers.append(described["normalizer"])
        described["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        for token in described["added_tokens"]:
            if token["special"] or token["content"] in self._placeholders:
                token["normalized"] = False
        return tokenizers.Tokenizer.from_str(json.dumps(described))


def _with_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """A message whose content is a list of parts."""
    if isinstance(message.get("content"), str):
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    return message


def _first_characters(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the first character of each of these texts, wherever one occurs."""
    rests: dict[str, list[str]] = {}  # By the first two characters, which spares trying each text in turn.
    for text in texts:
        rests.setdefault(re.escape(text[:2]), []).append(re.escape(text[2:]))
    alternatives = [f"(?={start}(?:{'|'.join(rest)}))." for start, rest in rests.items()]
    return re.compile("|".join(alternatives) or "(?!)", re.DOTALL)


def _with_breaks(value: Any, pattern: re.Pattern[str]) -> Any:
    """A copy of a JSON value, with a break after each match in its strings."""
    if isinstance(value, Mapping):
        return {_with_breaks(key, pattern): _with_breaks(each, pattern) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_with_breaks(each, pattern) for each in value]
    if isinstance(value, str):
        return pattern.sub(rf"\g<0>{_BREAK}", value)
    return value


@cache
def _byte_alphabet() -> dict[str, int]:
    """The characters with which a byte-level vocabulary spells bytes."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
