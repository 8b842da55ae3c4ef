"""An image from a user: checked from its header, kept as its file's bytes, and decoded only on demand.

Pillow and numpy are imported with the first image, so that neither text nor the command's help waits for them.
"""

import contextlib
import hashlib
import importlib
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from orbitquant.errors import InputError
from orbitquant.runtime.support.locks import fork_safe_lock

if TYPE_CHECKING:
    import PIL.Image

MAX_MEGAPIXELS = 50
MAX_IMAGE_BYTES = 128 << 20
_LONGEST_SHOWN_PATH = 255  # A longer one is likely to be an image's data, which no message may quote.


class _Format(NamedTuple):
    name: str
    signature: bytes  # A pattern for the first bytes of its files.
    plugin: str  # Pillow reads it with the class <plugin>ImageFile of the module <plugin>ImagePlugin.


_FORMATS = (
    _Format("PNG", rb"\x89PNG\r\n\x1a\n", "Png"),
    _Format("JPEG", rb"\xff\xd8\xff", "Jpeg"),  # A phone's MPO is a JPEG with further pictures behind it.
    _Format("WebP", rb"(?s)RIFF....WEBP", "WebP"),
    _Format("GIF", rb"GIF8[79]a", "Gif"),
)
_ORIENTATION_TAG = 0x0112
# For each of EXIF's orientations but the upright one, the member of Pillow's Transpose that shows the image upright.
_TRANSPOSITIONS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)

_decoding = fork_safe_lock()  # Decoding takes a dozen bytes or more for each pixel, so images take turns.


@dataclass(frozen=True)
class Image:
    """A PNG, JPEG, WebP or GIF file whose header has been checked. Of an animation, only the first frame counts."""

    data: bytes = field(repr=False, compare=False)
    digest: bytes  # Of the data.
    size: tuple[int, int]  # The width and the height, as it is shown.
    place: str  # The words by which an error points to it, such as "image 2 of message 3".
    orientation: int = 1  # EXIF's.

    @classmethod
    def of_bytes(cls, data: bytes, place: str) -> "Image":
        """Checks the header of an image file's content."""
        with _opened(data, place) as opened:
            width, height = opened.size
            orientation = _orientation(opened)
        if orientation in _SIDEWAYS_ORIENTATIONS:
            width, height = height, width
        return cls(data, hashlib.sha256(data).digest(), (width, height), place, orientation)

    @classmethod
    def of_file(cls, path: str | os.PathLike[str], place: str) -> "Image":
        """Reads an image file, and checks its header."""
        name = os.fspath(path)
        source = place if name in place or len(name) > _LONGEST_SHOWN_PATH else f"{place} from {name}"
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_IMAGE_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot read {source}: {error.strerror}. Check the path.") from None
        except ValueError:
            raise InputError(f"cannot read {place}: no file can have that name. Check the path.") from None
        if len(data) > MAX_IMAGE_BYTES:
            raise InputError(f"{place} is larger than {MAX_IMAGE_BYTES >> 20} MiB. Save it as a smaller file.")
        return cls.of_bytes(data, place)

    @classmethod
    def of_pil(cls, image: "PIL.Image.Image", place: str) -> "Image":
        """Takes a copy of what one of Pillow's images shows now."""
        _check_size(image.size, place)
        if image.mode in ("I", "F"):
            raise InputError(f"{place} has the mode {image.mode}, in which white has no set value. Convert it to RGB.")
        file = io.BytesIO()
        with _decoding, _refusing_damage(place):
            shown = _as_shown(image, _orientation(image))
            shown.info.clear()
            shown.save(file, "PNG", compress_level=0)
        return cls.of_bytes(file.getvalue(), place)

    @property
    def media_type(self) -> str:
        return f"image/{_format_of(self.data, self.place).name.lower()}"

    def decode(self) -> "PIL.Image.Image":
        """The pixels in RGB, upright, and on white where they are transparent. A cut or damaged file is refused."""
        with _decoding, _opened(self.data, self.place) as opened:
            return _as_shown(opened, self.orientation)


def _format_of(data: bytes, place: str) -> _Format:
    for candidate in _FORMATS:
        if re.match(candidate.signature, data):
            return candidate
    raise InputError(f"{place} is not a PNG, JPEG, WebP or GIF image. Convert it to one of those.")


@contextlib.contextmanager
def _opened(data: bytes, place: str) -> Iterator["PIL.Image.Image"]:
    """Yields an image of which only the header has been read. Pillow's errors within the block become refusals.

    PIL.Image.open is passed over, since it imports the readers of all formats and warns of sizes that we refuse.
    """
    plugin = _format_of(data, place).plugin
    reader = getattr(importlib.import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")
    with _refusing_damage(place), reader(io.BytesIO(data)) as opened:
        _check_size(opened.size, place)
        yield opened


@contextlib.contextmanager
def _refusing_damage(place: str) -> Iterator[None]:
    """Replaces Pillow's errors, which are of many types and may quote the image's data."""
    import PIL.Image

    try:
        yield
    except (InputError, MemoryError):
        raise
    except PIL.Image.DecompressionBombError:
        _refuse_size(place)
    except Exception:  # noqa: BLE001 (each format's reader has errors of its own)
        raise InputError(f"{place} is cut short or damaged. Save it again, and give the whole file.") from None


def _check_size(size: tuple[int, int], place: str) -> None:
    width, height = size
    if width * height == 0:
        raise InputError(f"{place} has no pixels. Leave it out.")
    if width * height > MAX_MEGAPIXELS * 1_000_000:
        _refuse_size(place)


def _refuse_size(place: str) -> NoReturn:
    raise InputError(f"{place} has more than {MAX_MEGAPIXELS} megapixels. Scale it down.") from None


def _orientation(image: "PIL.Image.Image") -> int:
    """EXIF's orientation. As in a viewer, damaged metadata leaves an image as it is."""
    import PIL.Image

    try:
        # A PNG's own method would decode it, in case its metadata comes after its pixels.
        orientation = PIL.Image.Image.getexif(image).get(_ORIENTATION_TAG)
    except Exception:  # noqa: BLE001 (damaged metadata can raise any type of error)
        return 1
    return orientation if isinstance(orientation, int) and orientation in _TRANSPOSITIONS else 1


def _as_shown(image: "PIL.Image.Image", orientation: int) -> "PIL.Image.Image":
    """A new image in RGB, upright and on white."""
    import PIL.Image

    if image.mode.startswith("I;16"):
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        shown = PIL.Image.new("RGB", image.size, "white")
        shown.paste(layer, mask=layer)
    else:
        shown = image.convert("RGB")
    if orientation in _TRANSPOSITIONS:
        return shown.transpose(PIL.Image.Transpose[_TRANSPOSITIONS[orientation]])
    return shown


def _in_eight_bits(grey: "PIL.Image.Image") -> "PIL.Image.Image":
    """Scales 16-bit grey down, with white for a transparent level. Pillow would clip all but the darkest to white."""
    import numpy as np
    import PIL.Image

    levels = np.asarray(grey)
    scaled = (levels >> 8).astype(np.uint8)
    if "transparency" in grey.info:
        scaled[levels == grey.info["transparency"]] = 255
    return PIL.Image.fromarray(scaled)
