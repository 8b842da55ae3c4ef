"""What the protocols have in common where a request holds images."""

from collections.abc import Sequence
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.chat.data_urls import InlineImage

Piece = str | InlineImage  # Of a message's content.
Content = str | list[Json | InlineImage]

# An agent sends a result again with every later turn, so a refusal would end its conversation for good.
UNFETCHED_IMAGE_NOTE = "[The tool's image is left out here, because only its address was given.]"
_URL_KEYS = ("url", "image_url", "file_data")


def read_image_url(url: object, place: str, *, is_result: bool) -> Piece:
    """The image of a data URL. Any other URL is refused, or in a tool's result becomes a note."""
    try:
        return InlineImage.of_url(url, place)
    except InputError:
        if is_result:
            return UNFETCHED_IMAGE_NOTE
        raise


def as_content(pieces: Sequence[Piece]) -> Content:
    """The pieces as a list of parts, or as one string if all are text."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return "\n".join(texts)
    return [{"type": "text", "text": piece} if isinstance(piece, str) else piece for piece in pieces]


def media_bytes(value: Any) -> int:
    """How much of a parsed body is files in base64, which the tokenizer never gets."""
    if isinstance(value, list):
        return sum(media_bytes(each) for each in value if isinstance(each, list | dict))
    total = 0
    for key, each in value.items():
        if isinstance(each, list | dict):
            total += media_bytes(each)
        elif isinstance(each, str):
            is_data_url = key in _URL_KEYS and each.startswith("data:")
            if is_data_url or (key == "data" and value.get("type") == "base64"):
                total += len(each)
    return total
