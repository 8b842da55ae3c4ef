"""Images that come within a request, as base64 text. No other kind of URL is ever followed."""

import base64
import binascii
import re
from dataclasses import dataclass, field

from orbitquant.errors import InputError
from orbitquant.runtime.vision.image import Image

# The media type is passed over, since clients often name a wrong one. An image's own first bytes tell its format.
_DATA_URL_HEAD = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class InlineImage:
    """A content part that holds an image in base64. It is read only once it is known that the model can see."""

    encoded: str = field(repr=False)
    place: str

    @classmethod
    def of_url(cls, url: object, place: str) -> "InlineImage":
        """Takes a data URL, or OpenAI's object that holds one."""
        if isinstance(url, dict):
            url = url.get("url")
        head = _DATA_URL_HEAD.match(url) if isinstance(url, str) else None
        if head is None:
            raise InputError(
                f"{place} is not a data URL, and no address, path or file id is followed. "
                "Send the image itself, as data:image/png;base64,..."
            )
        return cls(head.string[head.end() :], place)

    def read(self) -> Image:
        """Checks the image's header. Its base64 may be wrapped in lines, unpadded, or in the alphabet for URLs."""
        try:
            digits = self.encoded.encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
            data = base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
        except (UnicodeEncodeError, binascii.Error):
            raise InputError(f"{self.place} is cut short, or is not valid base64. Encode the file again.") from None
        return Image.of_bytes(data, self.place)


def data_url(image: Image) -> str:
    """The URL that holds an image's file."""
    return f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"
