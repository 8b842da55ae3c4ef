"""Compiles grammars with llguidance, and follows one through a reply's tokens."""

import json
import queue
import re
import threading
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from orbitquant.errors import GrammarError, InputError
from orbitquant.runtime.engine.constraint import Constraint
from orbitquant.runtime.text.lark import Lark
from orbitquant.runtime.text.tokenizer import Tokenizer

COMPILE_LIMIT_S = 10
_KEPT_GRAMMARS = 16
# llguidance recurses along a chain of rules or references. The longest one that our size limit admits needs this stack.
_COMPILER_STACK_BYTES = 256 << 20
_stack_size_lock = threading.Lock()
_NO_TEXT_FITS = "NoExtensionBias"


class Matcher(Constraint):
    def __init__(self, start: Any, unwanted_ends: Collection[int]) -> None:
        """`start` is llguidance's matcher, which is copied. It knows end ids that this request may not use."""
        self._start, self._inner, self._unwanted_ends = start, start.deep_copy(), unwanted_ends
        self._tokens: list[int] = []

    def write_mask(self, words: np.ndarray) -> None:
        mask = np.frombuffer(self._inner.compute_bitmask(), np.int32)[: len(words)]
        self._check()
        words[: len(mask)] = mask
        for token in () if self.is_complete else self._unwanted_ends:
            words.view(np.uint8)[token // 8] &= 0xFF ^ 1 << token % 8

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
            raise GrammarError(f"the reply's grammar cannot be followed further: {_reason(self._inner)}. Simplify it.")


class GrammarCompiler:
    """Compiles for one vocabulary, and keeps the latest grammars."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: Sequence[int], markers: Collection[int]) -> None:
        """`markers` are special tokens that a grammar may spell out like any text."""
        import llguidance

        if not end_ids:
            raise InputError("a constrained reply needs an end token, and this model has none. Set its eos_token_id.")
        self._end_ids = end_ids
        vocabulary = _Vocabulary(tokenizer, size, end_ids, markers)
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=list(end_ids))
        self._compiled = lru_cache(_KEPT_GRAMMARS)(partial(_compile_in_time, self._tokenizer))

    def constraint(self, lark: Lark, begun: str, end_ids: Collection[int]) -> Callable[[], Constraint]:
        """What makes a matcher for a reply whose prompt already holds the text `begun`."""
        start = self._compiled(lark.source())
        if start.is_error():
            raise InputError(self._explain(lark, start))
        if begun and not (start := start.deep_copy()).consume_tokens(self._tokenizer.greedy_tokenize(begun)):
            raise InputError(f"the final message is not how a reply under {lark.subject} can begin. Change it.")
        return partial(Matcher, start, [token for token in self._end_ids if token not in end_ids])

    def _explain(self, lark: Lark, failed: Any) -> str:
        """Names the part of a grammar that does not compile, by trying each alone."""
        subject, source = lark.subject, None
        if len(lark.parts) > 1:
            subject, source = _within_limit(partial(_first_bad_part, self._tokenizer, lark)) or (subject, None)
        reason = _reason(_compile_in_time(self._tokenizer, source) if source else failed)
        way_out = 'Change it, or give the tool "strict": false.' if "tool" in subject else "Change it."
        return f"{subject} cannot be enforced: {reason}. {way_out}"


class _Vocabulary:
    """A tokenizer in the form that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: Sequence[int], markers: Collection[int]) -> None:
        self.tokens = tokenizer.token_bytes(range(size)) + [b""] * (max(end_ids) + 1 - size)
        special = {token for token in tokenizer.special_tokens if token < size and token not in markers}
        self.special_token_ids, self.eos_token_id = sorted({*special, *end_ids}), end_ids[0]
        self._tokenizer, self._byte_ids = tokenizer, {piece: token for token, piece in enumerate(self.tokens)}

    def __call__(self, text: str) -> list[int]:
        """Tokens that spell exactly this text. A tokenizer may add a space or normalize, and then bytes are used."""
        ids = self._tokenizer.encode_rendered(text)
        is_plain = all(token < len(self.tokens) for token in ids) and set(ids).isdisjoint(self.special_token_ids)
        if is_plain and b"".join(self.tokens[token] for token in ids) == text.encode():
            return ids
        return self._longest_pieces(text.encode())

    def _longest_pieces(self, rest: bytes) -> list[int]:
        ids = []
        while found := next((rest[:end] for end in range(16, 0, -1) if rest and rest[:end] in self._byte_ids), None):
            ids.append(self._byte_ids[found])
            rest = rest[len(found) :]
        return ids


def _compile(tokenizer: Any, source: str) -> Any:
    import llguidance

    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(tokenizer, source, log_level=0, limits=limits)
    matcher.compute_bitmask()  # A grammar that no text fits fails only here.
    return matcher


def _compile_in_time(tokenizer: Any, source: str) -> Any:
    return _within_limit(partial(_compile, tokenizer, source))


def _first_bad_part(tokenizer: Any, lark: Lark) -> tuple[str, str] | None:
    sources = ((subject, json.dumps({"grammars": [part]})) for subject, part in lark.parts)
    return next((pair for pair in sources if _compile(tokenizer, pair[1]).is_error()), None)


def _within_limit(work: Callable[[], Any]) -> Any:
    """Runs it on a thread with a large stack. llguidance cannot be interrupted, so a slow one is left to end alone."""
    outcome = queue.SimpleQueue[Any]()
    with _stack_size_lock:
        usual = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            threading.Thread(target=lambda: outcome.put(work()), name="grammar compiler", daemon=True).start()
        finally:
            threading.stack_size(usual)
    try:
        return outcome.get(timeout=COMPILE_LIMIT_S)
    except queue.Empty:
        raise InputError(f"the schema or grammar takes over {COMPILE_LIMIT_S} s to compile. Simplify it.") from None


def _reason(matcher: Any) -> str:
    """llguidance's message, without the excerpt of the grammar."""
    text = re.split(r"\n +\d+ \||\n<non-verbose", matcher.get_error())[0]
    return "no text fits it" if text == _NO_TEXT_FITS else " ".join(re.sub(r"\n +\^+", "", text).split()).rstrip(".")
