"""Reads the images of a chat for one model, and finds their places among the prompt's ids."""

import os
import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from orbitquant.errors import ContextLengthError, InputError
from orbitquant.runtime.engine.prompt import EmbeddingSpan
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.support.locks import fork_safe_lock
from orbitquant.runtime.support.options import Messages
from orbitquant.runtime.text.chat.data_urls import InlineImage
from orbitquant.runtime.text.chat.image_marks import ShownImage
from orbitquant.runtime.text.tokens.tokenizer import Tokenizer
from orbitquant.runtime.vision.image import Image
from orbitquant.runtime.vision.processor import FAMILIES, ImageProcessor

_NOTE = "[The tool's image is left out here, because you can read only text.]"
_RESULT_ROLES = ("tool", "function")
_REMEMBERED_IMAGES = 16_384  # So many images are known to be whole, at about 200 bytes each.
_remembering = fork_safe_lock()


def placeholder_of(folder: ModelFolder) -> str | None:
    """The token that stands for a row of an image's embeddings, if the model can see."""
    if folder.blindness is not None:
        return None
    return FAMILIES[folder.settings["model_type"]].placeholder


def has_images(prompt: object) -> bool:
    """Whether a prompt, which need not have been checked, is a chat with an image."""
    if not isinstance(prompt, list | tuple) or not prompt or not isinstance(prompt[0], Mapping):
        return False
    return any(_is_image(part) for message in prompt for part in _parts(message))


class ImageReader:
    """Checks the image parts of chats. It loads nothing before the first."""

    def __init__(self, folder: ModelFolder, tokenizer: Tokenizer) -> None:
        self._folder = folder
        self._tokenizer = tokenizer
        self._blindness = folder.blindness
        self._whole = OrderedDict[tuple[bytes, bytes], None]()  # Partitions and digests, the least recent first.

    def require_sight(self, place: str) -> None:
        """Refuses an image if the model cannot see."""
        if self._blindness is not None:
            raise InputError(f"{place} cannot be shown: {self._blindness}")

    def show(self, image: Image) -> ShownImage:
        """Works out an image's tokens from its size. It refuses one that the model cannot take."""
        self.require_sight(image.place)
        return ShownImage(image, self._processor.marker, self._processor.expansion(image))

    def read(self, messages: Messages, most: int, name: str) -> Messages:
        """The messages, with a ShownImage for each image part. Only the images' headers are read.

        It stops as soon as the images alone have more than twice `most` tokens.
        """
        if not has_images(messages):
            return messages
        read_messages = []
        placeholders = 0
        for number, message in enumerate(messages, 1):
            parts = list(_parts(message))
            indices = [index for index, part in enumerate(parts) if _is_image(part)]
            for count, index in enumerate(indices, 1):
                part = self._read_part(parts[index], message.get("role"), f"image {count} of message {number}")
                parts[index] = part
                if isinstance(part, ShownImage):
                    placeholders += part.placeholders
                if placeholders > 2 * most:
                    raise ContextLengthError(
                        f"the images of {name} take far more than the {most} tokens that max_length leaves room for. "
                        "Give fewer or smaller ones, or load the model with a larger max_length.",
                        limit=most,
                    )
            read_messages.append({**message, "content": parts} if indices else message)
        return read_messages

    def spans(self, ids: list[int], images: Sequence[ShownImage]) -> list[EmbeddingSpan]:
        """The images' spans, each at its run of placeholders among the ids."""
        if not images:
            return []
        positions = [position for position, token in enumerate(ids) if token == self._processor.placeholder_id]
        if len(positions) != sum(image.placeholders for image in images):
            raise InputError("the tokenizer does not give this model's tokens for an image. Restore its own files.")
        spans = []
        taken = 0
        for image in images:
            for span in image.expansion.spans:
                spans.append(replace(span, start=positions[taken]))
                taken += span.length
        return spans

    def is_known_whole(self, image: Image, partition: bytes) -> bool:
        """Whether an image has been checked lately. An agent sends each with every turn.

        As with cached prompts, the time taken must not show what a client of another partition has sent.
        """
        key = (partition, image.digest)
        with _remembering:
            if key in self._whole:
                self._whole.move_to_end(key)
            return key in self._whole

    def check_whole(self, image: Image, partition: bytes = b"") -> None:
        """Refuses an image that does not decode, and remembers one that does."""
        if self.is_known_whole(image, partition):
            return
        image.decode()
        with _remembering:
            self._whole[partition, image.digest] = None
            if len(self._whole) > _REMEMBERED_IMAGES:
                self._whole.popitem(last=False)

    def _read_part(self, part: Any, role: object, place: str) -> ShownImage | dict[str, str]:
        if isinstance(part, ShownImage):
            return part
        if isinstance(part, InlineImage):
            place = part.place
        if role != "user" and role not in _RESULT_ROLES:
            raise InputError(f"{place} is in neither a user's message nor a tool's result. Move it to one of those.")
        if self._blindness is not None and role in _RESULT_ROLES:
            # An agent sends a result again with every later turn, so a refusal would end its conversation for good.
            return {"type": "text", "text": _NOTE}
        self.require_sight(place)
        return self.show(_image_of(part, place))

    @cached_property
    def _processor(self) -> ImageProcessor:
        return ImageProcessor(self._folder, self._tokenizer.encode_rendered)


def _parts(message: object) -> Sequence[object]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def _is_image(part: object) -> bool:
    if isinstance(part, Mapping):
        return part.get("type") in ("image", "image_url")
    return isinstance(part, InlineImage | ShownImage)


def _image_of(part: InlineImage | Mapping[str, Any], place: str) -> Image:
    """A part's image. The readers of requests' bodies give only InlineImages, so no request can name a file."""
    if isinstance(part, InlineImage):
        return part.read()
    if part["type"] == "image_url":
        return InlineImage.of_url(part.get("image_url"), place).read()
    source = part.get("image")
    if isinstance(source, str) and source.startswith(("data:", "http://", "https://")):
        return InlineImage.of_url(source, place).read()
    if isinstance(source, str | os.PathLike):
        return Image.of_file(source, place)
    pillow = sys.modules.get("PIL.Image")  # A caller who has one of its images has imported it.
    if pillow and isinstance(source, pillow.Image):
        return Image.of_pil(source, place)
    raise InputError(f'{place} must be {{"type": "image", "image": ...}}, with a path or a PIL image.')
