"""Turns the texts to embed into token ids, and refuses by its index any that would get a wrong vector."""

from collections.abc import Sequence
from itertools import takewhile
from typing import TypeGuard

from orbitquant.errors import ContextLengthError, InputError
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.text.prompts import MOST_CHARACTERS_PER_TOKEN
from orbitquant.runtime.text.tokens.tokenizer import Tokenizer

EmbeddingInput = str | list[int]

_TEXTS_AT_ONCE = 256  # The tokenizer shares them among its threads, and takes far more memory than their ids do.
_TIKTOKEN_IDS = 100_277  # The size of cl100k_base, whose ids LangChain sends to any server by default.
_SEND_TEXT = "Send text instead; in LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False."


class EmbeddingTexts:
    """An embedding model's tokenizer, with its prompt and its limit of length. It needs no weights."""

    def __init__(self, folder: ModelFolder, max_length: int | None) -> None:
        """`max_length` can only lower the model's own limit."""
        tokenizer = Tokenizer.find(folder.companions())
        if tokenizer is None:
            raise InputError(f"{folder.name} has no tokenizer. Add its tokenizer.json.")
        assert folder.embedder is not None
        self._tokenizer = tokenizer
        self._spec = folder.embedder
        self._vocabulary = folder.architecture.vocabulary
        own_limit = self._spec.max_length or int(tokenizer.inner.model_max_length)
        self.max_length = min(own_limit, folder.architecture.context, max_length or own_limit)

        # The special tokens that the tokenizer puts around every text.
        probe = tokenizer.inner("a", return_special_tokens_mask=True, verbose=False)
        ids: list[int] = probe["input_ids"]
        is_added: list[int] = probe["special_tokens_mask"]
        self._opening = ids[: _count_leading(is_added)]
        self._closing = ids[len(ids) - _count_leading(is_added[::-1]) :]

        self.unpooled_tokens = 0  # How many of a text's first tokens the pooling leaves out.
        if self._spec.prompt and not self._spec.pools_prompt:
            [prompt_ids] = self._tokenize([""])
            self.unpooled_tokens = len(prompt_ids) - len(self._closing)

    def encode(self, inputs: Sequence[EmbeddingInput]) -> list[list[int]]:
        """The ids of each text. A list of ids is only checked."""
        encoded = []
        for begin in range(0, len(inputs), _TEXTS_AT_ONCE):
            numbered = enumerate(inputs[begin : begin + _TEXTS_AT_ONCE], begin)
            named = {f"the input at index {index}": each for index, each in numbered}
            for name, each in named.items():
                self._check_input(name, each)
            tokenized = iter(self._tokenize([each for each in named.values() if isinstance(each, str)]))
            for name, each in named.items():
                ids = next(tokenized) if isinstance(each, str) else each
                self._check_ids(name, ids)
                encoded.append(ids)
        return encoded

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        texts = [self._spec.prompt + text for text in texts]
        if self._spec.lower_case:
            texts = [text.lower() for text in texts]
        tokenized = self._tokenizer.inner(
            texts, return_attention_mask=False, return_token_type_ids=False, verbose=False
        )
        return list(tokenized["input_ids"])

    def _check_input(self, name: str, given: object) -> None:
        if isinstance(given, str | list) and not given:
            raise InputError(f"{name} is empty, and so has no meaning to embed. Leave it out.")
        if is_ids(given):
            self._check_own_ids(name, given)
            return
        text = check_text(name, given)
        is_hopeless = len(text) > MOST_CHARACTERS_PER_TOKEN * self.max_length
        if is_hopeless or self._tokenizer.surely_exceeds(text, self.max_length):
            raise self._too_long(f"{name} has {len(text)} characters", None)

    def _check_own_ids(self, name: str, ids: list[int]) -> None:
        """Refuses ids that may be another tokenizer's. Only the special tokens around them can tell.

        One such token proves nothing if tiktoken has its id too, since an ordinary text may begin or end with that.
        """
        opening = self._opening
        closing = self._closing
        if self._spec.prompt:
            raise InputError(f"{name} is token ids, but this model puts a prompt before each text. {_SEND_TEXT}")
        has_both_ends = bool(opening and closing)
        if not has_both_ends and all(token < _TIKTOKEN_IDS for token in opening + closing):
            raise InputError(f"{name} is token ids, which this model cannot tell from another's. {_SEND_TEXT}")
        if ids[: len(opening)] != opening or ids[len(ids) - len(closing) :] != closing:
            form = ", ".join(map(str, [*opening, "...", *closing]))
            raise InputError(f"{name} is token ids, but not this model's, which have the form [{form}]. {_SEND_TEXT}")

    def _check_ids(self, name: str, ids: list[int]) -> None:
        if not ids:
            raise InputError(f"{name} has no tokens, and so no meaning to embed. Leave it out.")
        if len(ids) > self.max_length:
            raise self._too_long(f"{name} has {len(ids)} tokens", len(ids))
        for token in (min(ids), max(ids)):
            if not 0 <= token < self._vocabulary:
                raise InputError(f"{name} holds the id {token}, but the model's run from 0 to {self._vocabulary - 1}.")

    def _too_long(self, size: str, tokens: int | None) -> ContextLengthError:
        return ContextLengthError(
            f"{size}, but this model takes at most {self.max_length} tokens. Split it into shorter texts.",
            tokens=tokens,
            limit=self.max_length,
        )


def is_ids(given: object) -> TypeGuard[list[int]]:
    """Whether an input is a list of token ids."""
    return isinstance(given, list) and all(type(token) is int for token in given)


def embedding_max_length(folder: ModelFolder) -> int:
    """The most tokens that an embedding model takes in a text. No weights are read."""
    return EmbeddingTexts(folder, None).max_length


def _count_leading(flags: list[int]) -> int:
    return len(list(takewhile(bool, flags)))
