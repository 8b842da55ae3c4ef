"""Carries images through the rewriting of a chat, and into its template.

A message's content is one string while the chat is rewritten. In it each image has a mark, which so stays in its place
among the words. The marks become parts, or the family's markers, only when the template is called.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.vision.image import Image

if TYPE_CHECKING:
    from orbitquant.runtime.vision.processor import ImageText

_MARK_START = secrets.token_hex(16)  # No text can spell it, since it never leaves this process.
_MARK = re.compile(f"({_MARK_START}[0-9a-f]{{64}})")


@dataclass(frozen=True)
class ShownImage:
    """A content part that holds an image which the model can take."""

    image: Image
    marker: str  # What the family's chat template writes for an image.
    expansion: "ImageText"  # What takes the marker's place.

    @property
    def mark(self) -> str:
        return _MARK_START + self.image.digest.hex()

    @property
    def placeholders(self) -> int:
        return sum(span.length for span in self.expansion.spans)


class TemplateChat(NamedTuple):
    """Messages as a template is to get them, and their images in order."""

    messages: list[Json]
    images: list[ShownImage]


def without_marks(
    messages: list[Json], images: Mapping[str, ShownImage], takes_parts: Callable[[str, str], bool]
) -> TemplateChat:
    """Replaces the marks, by which `images` are keyed. `takes_parts(role, marker)` says what the template can do.

    If it would drop or refuse an image part in a role's message, it gets the marker within that message's words.
    """
    chat = TemplateChat([], [])
    for message in messages:
        pieces = _MARK.split(message["content"]) if images else []
        shown = [images[mark] for mark in pieces[1::2]]
        if shown and takes_parts(message["role"], shown[0].marker):
            parts = [{"type": "image"} if each in images else {"type": "text", "text": each} for each in pieces if each]
            message = message | {"content": parts}
        elif shown:
            message = message | {"content": shown[0].marker.join(pieces[::2])}
        chat.messages.append(message)
        chat.images.extend(shown)
    return chat


def expand_markers(text: str, images: list[ShownImage]) -> str | None:
    """Puts each image's expansion in place of its marker. None if the text has more or fewer markers than images."""
    if not images:
        return text
    first, *rest = text.split(images[0].marker)
    if len(rest) != len(images):
        return None
    return first + "".join(image.expansion.text + after for image, after in zip(images, rest, strict=True))
