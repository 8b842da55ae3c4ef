"""Finds a pool's cached pages by the tokens that they were computed from."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import NamedTuple


@dataclass(frozen=True)
class PageKey:
    """Everything that a page's keys and values depend on."""

    before: bytes  # A digest of the partition, of the RoPE table in use, and of all the tokens before the page.
    tokens: tuple[int, ...]  # The keys of its own tokens, which need not fill it.

    def digest(self) -> bytes:
        """The `before` of the next page."""
        return hashlib.sha256(self.before + ",".join(map(str, self.tokens)).encode()).digest()


class PageMatch(NamedTuple):
    """A cached page that begins with the wanted tokens. Matches are ordered by how many it has."""

    tokens: int
    page: int


_NO_MATCH = PageMatch(tokens=0, page=0)


class PrefixIndex:
    """The keys of the pages that later prompts may reuse."""

    def __init__(self) -> None:
        self._keys: dict[int, PageKey] = {}
        self._pages_after: dict[bytes, dict[int, tuple[int, ...]]] = {}  # By `before`: each page with its tokens.

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def key_of(self, page: int) -> PageKey | None:
        return self._keys.get(page)

    def add(self, page: int, key: PageKey) -> None:
        """Lists a page, or updates its entry now that it holds more tokens."""
        self._keys[page] = key
        self._pages_after.setdefault(key.before, {})[page] = key.tokens

    def remove(self, page: int) -> None:
        """Takes a page off the list, if it is on it."""
        key = self._keys.pop(page, None)
        if key is None:
            return
        siblings = self._pages_after[key.before]
        del siblings[page]
        if not siblings:
            del self._pages_after[key.before]

    def best_match(self, key: PageKey) -> PageMatch:
        """The page that follows the same text and holds the most leading tokens of `key`. That may be none of them."""
        candidates = self._pages_after.get(key.before, {})
        matches = (PageMatch(common_length(key.tokens, tokens), page) for page, tokens in candidates.items())
        return max(matches, default=_NO_MATCH)

    def covered_by(self, page: int) -> list[int]:
        """The other pages that hold nothing beyond what this one does."""
        key = self._keys[page]
        siblings = self._pages_after[key.before]
        return [other for other, tokens in siblings.items() if other != page and key.tokens[: len(tokens)] == tokens]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens the two have in common."""
    if first == second:
        return len(first)
    return sum(takewhile(bool, map(eq, first, second)))
