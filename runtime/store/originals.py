"""Finds the repository that a model in a format that is not read was made from, so that the refusal can name it.

A stranger wrote that name. So it is passed on only if it has the form of a hub id, and it is never opened.
"""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from orbitquant.errors import InputError

CARD = "README.md"
SECOND_ROUNDING = "a second rounding would be worse than either"

_HUB_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,95}"
_HUB_ID_OR_URL = re.compile(rf"(?:https://(?:huggingface\.co|hf\.co)/)?(?P<id>{_HUB_NAME}/{_HUB_NAME})/?")
_GGUF_HEAD_BYTES = 1 << 20  # The general keys come first, before the vocabulary.
_GGUF_STRING_TYPE = 8
_GGUF_SOURCE_KEYS = ("general.source.huggingface.repository", "general.source.repo_url", "general.source.url")
_GGUF_PARENT_KEY = "general.base_model.0.repo_url"


class Original(NamedTuple):
    """A hub id, and the words with which a refusal says where it was found."""

    name: str
    claim: str

    @classmethod
    def of(cls, value: object, claim: str) -> "Original | None":
        """None unless the value is a hub id, or the address of one."""
        match = _HUB_ID_OR_URL.fullmatch(value) if isinstance(value, str) else None
        return cls(match["id"], claim) if match else None


def advice(original: Original | None) -> str:
    """The way out of a refusal: the last sentence or two of its message."""
    way_out = "Name the model that it was made from, which is quantized on first use."
    return f"{way_out} {original.claim} {original.name}." if original else way_out


def gguf_refusal(name: str, original: Original | None) -> InputError:
    cause = f"{name} is in llama.cpp's GGUF format, which is not read: its weights are rounded as a rule"
    return InputError(f"{cause}, and {SECOND_ROUNDING}. {advice(original)}")


def original_in_card(folder: Path, own_name: str = "") -> Original | None:
    """The one `base_model` in the header of a folder's card."""
    from huggingface_hub import metadata_load

    if not (folder / CARD).is_file():
        return None
    named = None
    with contextlib.suppress(Exception):  # A broken card must not hide the refusal, and YAML raises many types.
        named = (metadata_load(folder / CARD) or {}).get("base_model")
    if isinstance(named, list) and len(named) == 1:
        [named] = named
    return None if named == own_name else Original.of(named, "Its card names")


def original_of_gguf(path: Path) -> Original | None:
    """The source that a GGUF file's metadata names, or else the card beside it."""
    try:
        with path.open("rb") as file:
            head = file.read(_GGUF_HEAD_BYTES)
    except OSError:
        head = b""
    candidates = [Original.of(_gguf_string(head, key), "Its metadata names") for key in _GGUF_SOURCE_KEYS]
    candidates.append(original_in_card(path.parent))
    # The converter copies this key from its input's card, so for a fine-tune it names the model before that.
    candidates.append(Original.of(_gguf_string(head, _GGUF_PARENT_KEY), "By its metadata, that is or derives from"))
    return next(filter(None, candidates), None)


def _gguf_string(head: bytes, key: str) -> str | None:
    """The value of a key. An entry is the key's length and text, the value's type, and the value's length and text."""
    opening = len(key).to_bytes(8, "little") + key.encode() + _GGUF_STRING_TYPE.to_bytes(4, "little")
    _, found, rest = head.partition(opening)
    if not found:
        return None
    length = int.from_bytes(rest[:8], "little")
    return rest[8 : 8 + length].decode(errors="replace")
