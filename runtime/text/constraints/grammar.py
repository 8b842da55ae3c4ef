"""Compiles grammars with llguidance, and follows one through a reply's tokens."""

import re
import textwrap
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from orbitquant.errors import GrammarError, InputError
from orbitquant.runtime.engine.constraint import Constraint
from orbitquant.runtime.support.locks import fork_safe_lock
from orbitquant.runtime.text.constraints.lark import Lark
from orbitquant.runtime.text.tokens.tokenizer import Tokenizer

_KEPT_GRAMMARS = 16
_LONGEST_REASON = 300
_LONGEST_PIECE = 16  # In bytes.
# llguidance recurses along a chain of rules or references. The longest one that our size limit admits needs this stack.
_COMPILER_STACK_BYTES = 256 << 20
_stack_size_lock = fork_safe_lock()
_NO_TEXT_FITS = "NoExtensionBias"
# llguidance cannot be interrupted, so its work is bounded by counts and not by a clock. These are above its defaults,
# to leave room for the widest schema that our own budget admits.
_LIMITS = {
    "max_items_in_row": 30_000,
    "step_max_items": 500_000,
    "initial_lexer_fuel": 10_000_000,
    "step_lexer_fuel": 2_000_000,
}


class Matcher(Constraint):
    """One reply's place within a grammar, which says what tokens may come next."""

    def __init__(self, start: Any, unwanted_ends: Collection[int]) -> None:
        """`start` is llguidance's matcher, which is copied. It knows end ids that this request may not use."""
        self._start = start
        self._inner = start.deep_copy()
        self._unwanted_ends = unwanted_ends
        self._tokens: list[int] = []

    def write_mask(self, words: np.ndarray) -> None:
        mask = np.frombuffer(self._inner.compute_bitmask(), np.int32)[: len(words)]
        self._check()
        words[: len(mask)] = mask
        if not self.is_complete:
            for token in self._unwanted_ends:
                byte, bit = divmod(token, 8)
                words.view(np.uint8)[byte] &= 0xFF ^ (1 << bit)

    def accept(self, token: int) -> None:
        if not self.is_complete:
            self._tokens.append(token)
            self._inner.consume_token(token)
            self._check()

    def rewind(self, count: int) -> None:
        del self._tokens[-count:]
        if not self._inner.rollback(count):  # A matcher that has failed stays so.
            self._inner = self._start.deep_copy()
            self._inner.consume_tokens(self._tokens)

    def forced_tokens(self) -> list[int]:
        return list(self._inner.compute_ff_tokens())

    @property
    def is_complete(self) -> bool:
        return bool(self._inner.is_stopped())

    def _check(self) -> None:
        if self._inner.is_error():
            reason = failure_reason(self._inner)
            raise GrammarError(f"the reply's grammar cannot be followed further: {reason}. Simplify it.")


class GrammarCompiler:
    """Compiles grammars for one vocabulary, and keeps the latest ones."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: Sequence[int], markers: Collection[int]) -> None:
        """`markers` are special tokens that a grammar may spell out like any text."""
        import llguidance

        if not end_ids:
            raise InputError("a constrained reply needs an end token, and this model has none. Set its eos_token_id.")
        self._end_ids = end_ids
        vocabulary = _Vocabulary(tokenizer, size, end_ids, markers)
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=list(end_ids))
        self._compiled = lru_cache(_KEPT_GRAMMARS)(partial(_compile_on_large_stack, self._tokenizer))

    def constraint(self, lark: Lark, begun: str, end_ids: Collection[int]) -> Callable[[], Constraint]:
        """Returns a function that makes a matcher for a reply, of which the prompt already holds the text `begun`."""
        start = self._compiled(lark.source())
        if start.is_error():
            raise InputError(f"{lark.subject} cannot be enforced: {failure_reason(start)}. Change it.")
        if begun:
            start = start.deep_copy()
            if not start.consume_tokens(self._tokenizer.greedy_tokenize(begun)):
                raise InputError(f"the final message is not how a reply under {lark.subject} can begin. Change it.")
        return partial(Matcher, start, [token for token in self._end_ids if token not in end_ids])


class _Vocabulary:
    """A tokenizer in the form that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: Sequence[int], markers: Collection[int]) -> None:
        self.tokens = tokenizer.token_bytes(range(size)) + [b""] * (max(end_ids) + 1 - size)
        special = {token for token in tokenizer.special_tokens if token < size and token not in markers}
        self.special_token_ids = sorted({*special, *end_ids})
        self.eos_token_id = end_ids[0]
        self._tokenizer = tokenizer
        self._ids_by_bytes = {piece: token for token, piece in enumerate(self.tokens)}

    def __call__(self, text: str) -> list[int]:
        """Tokens that spell exactly this text. A tokenizer may add a space or normalize, and then bytes are used."""
        ids = self._tokenizer.encode_rendered(text)
        is_plain = all(token < len(self.tokens) for token in ids) and set(ids).isdisjoint(self.special_token_ids)
        if is_plain and b"".join(self.tokens[token] for token in ids) == text.encode():
            return ids
        return self._longest_pieces(text.encode())

    def _longest_pieces(self, rest: bytes) -> list[int]:
        """Spells bytes with the longest token each time, for as far as the vocabulary has one."""
        ids = []
        while rest:
            piece = rest[:_LONGEST_PIECE]
            while piece and piece not in self._ids_by_bytes:
                piece = piece[:-1]
            if not piece:
                break
            ids.append(self._ids_by_bytes[piece])
            rest = rest[len(piece) :]
        return ids


@cache
def byte_tokenizer() -> Any:
    """llguidance's tokenizer whose ids are the bytes themselves."""
    import llguidance

    return llguidance.LLTokenizer("byte")


def byte_matcher(lark: Lark) -> Any:
    """llguidance's matcher of a grammar, for trying it out without a model. It takes bytes as its tokens."""
    return _compile_on_large_stack(byte_tokenizer(), lark.source())


def _compile(tokenizer: Any, source: str) -> Any:
    import llguidance

    limits = llguidance.LLParserLimits(verbose_errors=False, precompute_large_lexemes=False, **_LIMITS)
    matcher = llguidance.LLMatcher(tokenizer, source, log_level=0, limits=limits)
    matcher.compute_bitmask()  # A grammar that no text fits fails only here.
    return matcher


def _compile_on_large_stack(tokenizer: Any, source: str) -> Any:
    """Compiles on a thread of its own, which has ended by the time that this returns or raises."""
    outcome = Future[Any]()

    def compile_and_report() -> None:
        try:
            outcome.set_result(_compile(tokenizer, source))
        except BaseException as error:  # noqa: BLE001 (a panic in Rust is no Exception, and the caller raises it)
            outcome.set_exception(error)

    thread = threading.Thread(target=compile_and_report, name="grammar compiler", daemon=True)
    with _stack_size_lock:
        usual = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    thread.join()
    return outcome.result()


def failure_reason(matcher: Any) -> str:
    """llguidance's message, without the excerpt of the grammar."""
    text = re.split(r"\n +\d+ \||\n<non-verbose", matcher.get_error())[0]
    if text == _NO_TEXT_FITS:
        return "no text fits it"
    return textwrap.shorten(re.sub(r"\n +\^+", "", text), _LONGEST_REASON).rstrip(".")
