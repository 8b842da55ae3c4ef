"""One file of the disk cache: a checksum, a line with the tokens of its page, and its contents as raw bytes."""

import contextlib
import os
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from orbitquant.kernels.cache import PAGE_POSITIONS
from orbitquant.runtime.engine.disk.layout import SNAPSHOT, entries_in, numbered
from orbitquant.runtime.engine.prefix_index import PageKey

_CHECKSUM_BYTES = 4
_LONGEST_TOKEN_LINE = 16384  # A token within an embedding span takes 88 characters.


class UnreadableEntry(Exception):
    """An entry's file is gone, or is not what was written."""

    def __init__(self, entry: "Entry") -> None:
        super().__init__(entry.path)
        self.entry = entry


@dataclass(frozen=True)
class Entry:
    """One pool's page or a snapshot, stored or not. Its path derives from all that decides its bits."""

    folder: Path  # Shared by all entries that follow the same text.
    page_number: int
    kind: str
    key: PageKey  # A snapshot's has the tokens that the state has seen of its last page.

    @cached_property
    def path(self) -> Path:
        return self.folder / f"{self.kind}-{numbered(len(self.key.tokens), self.key.digest())}"

    @property
    def length(self) -> int:
        """The position at which its tokens end."""
        return self.page_number * PAGE_POSITIONS + len(self.key.tokens)

    @property
    def longest_prefix_without(self) -> int:
        """The length of the longest prefix that surely does not need it."""
        if self.kind == SNAPSHOT:
            return self.length - 1
        return self.page_number * PAGE_POSITIONS

    def with_tokens(self, tokens: tuple[int, ...]) -> "Entry":
        """The entry of the same kind, after the same text, that has these tokens in its page."""
        return Entry(self.folder, self.page_number, self.kind, PageKey(self.key.before, tokens))

    def sibling_at(self, path: str) -> "Entry | None":
        """The entry that another file in the folder holds. None if its tokens do not agree with its name."""
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            file.seek(_CHECKSUM_BYTES)
            line = file.readline(_LONGEST_TOKEN_LINE)
            sibling = self.with_tokens(tuple(map(int, line.split())))
            if sibling.path == Path(path):
                return sibling
        return None

    def shorter_siblings(self) -> list[Path]:
        """The stored pages that hold only the first few of this one's tokens."""
        shorter = []
        for listed in entries_in(self.folder):
            if listed.kind == self.kind and listed.tokens < len(self.key.tokens):
                path = self.with_tokens(self.key.tokens[: listed.tokens]).path
                if path.name == listed.file.name:
                    shorter.append(path)
        return shorter

    def header(self, contents: np.ndarray) -> bytes:
        """What precedes the contents in the file. Its checksum covers the path, so no file can stand for another."""
        checksum = zlib.crc32("/".join(self.path.parts[-3:]).encode())
        checksum = zlib.crc32(contents.data, checksum)
        return checksum.to_bytes(_CHECKSUM_BYTES) + self._token_line

    def read(self, size: int) -> np.ndarray:
        """Its contents, uint8 [size]. Raises UnreadableEntry, after deleting any file, so that it is written again."""
        contents = np.empty(size, np.uint8)
        with contextlib.suppress(OSError), open(self.path, "rb") as file:
            header = file.read(_CHECKSUM_BYTES + len(self._token_line))
            is_whole = file.readinto(contents.data) == size and not file.read(1)
            if is_whole and header == self.header(contents):
                return contents
        with contextlib.suppress(OSError):
            os.unlink(self.path)
        raise UnreadableEntry(self)

    def read_ahead(self) -> None:
        """Asks the system to fetch the file, if there is one, while other work is done."""
        with contextlib.suppress(OSError), open(self.path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    @cached_property
    def _token_line(self) -> bytes:
        return " ".join(map(str, self.key.tokens)).encode() + b"\n"
