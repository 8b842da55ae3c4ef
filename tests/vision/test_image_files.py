"""Image files as people save them, and those that must be refused."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
import pytest

from orbitquant import InputError
from orbitquant.runtime.vision.image import Image
from tests.vision.tiny_vision import noise

FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
WHITE = (255, 255, 255)
RED = (255, 0, 0)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def plain(mode, colour):
    return PIL.Image.new(mode, (16, 8), colour)


def blank_png(width, height):
    """A PNG whose header has this size, and whose pixels are missing."""
    data = saved(plain("1", 0), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def animation(kind):
    return saved(plain("RGB", "red"), kind, save_all=True, append_images=[plain("RGB", "blue")], quality=100)


FILES = {
    "transparent PNG": (lambda: saved(plain("RGBA", (0, 0, 0, 0)), "PNG"), WHITE),
    "half transparent WebP": (lambda: saved(plain("RGBA", (255, 0, 0, 128)), "WEBP", lossless=True), (255, 127, 127)),
    "transparent grey": (lambda: saved(plain("LA", (0, 0)), "PNG"), WHITE),
    "transparent colour": (lambda: saved(plain("RGB", RED), "PNG", transparency=RED), WHITE),
    "palette": (lambda: saved(plain("RGB", RED).quantize(), "PNG"), RED),
    "transparent palette": (lambda: saved(plain("RGB", RED).quantize(), "GIF", transparency=0), WHITE),
    "one bit": (lambda: saved(plain("1", 1), "PNG"), WHITE),
    "grey JPEG": (lambda: saved(plain("L", 90), "JPEG"), (90, 90, 90)),
    "16-bit grey": (lambda: saved(plain("I;16", 90 * 257), "PNG"), (90, 90, 90)),
    "transparent 16-bit grey": (lambda: saved(plain("I;16", 900), "PNG", transparency=900), WHITE),
    "CMYK": (lambda: saved(plain("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
    "progressive JPEG": (lambda: saved(plain("RGB", RED), "JPEG", progressive=True), RED),
    "damaged EXIF": (lambda: saved(plain("RGB", RED), "PNG", exif=b"Exif\0\0not a header"), RED),
    "MPO": (lambda: animation("MPO"), RED),
    "animated GIF": (lambda: animation("GIF"), RED),
    "animated PNG": (lambda: animation("PNG"), RED),
    "animated WebP": (lambda: animation("WEBP"), RED),
}


@pytest.mark.parametrize("make, colour", FILES.values(), ids=FILES)
def test_a_file_gives_the_colour_that_a_viewer_shows_on_white(make, colour):
    for image in (Image.of_bytes(make(), "it"), Image.of_pil(PIL.Image.open(io.BytesIO(make())), "it")):
        shown = image.decode()
        assert (shown.mode, shown.size, image.size) == ("RGB", (16, 8), (16, 8))
        assert np.abs(np.asarray(shown, dtype=int) - colour).max() <= 2


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_exif_turns_an_image_and_its_size(kind):
    for orientation in range(10):
        exif = PIL.Image.Exif()
        exif[0x0112] = orientation
        data = saved(noise(), kind, exif=exif)
        expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
        for image in (Image.of_bytes(data, "it"), Image.of_pil(PIL.Image.open(io.BytesIO(data)), "it")):
            assert image.size == expected.size
            assert image.decode().tobytes() == expected.tobytes()


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_that_is_cut_anywhere_within_its_pixels_is_refused_by_its_place(kind):
    data = saved(noise(), kind)
    for length in range(12, len(data) - 24, 37):
        with pytest.raises(InputError, match=r"^image 2 is cut short"):
            Image.of_bytes(data[:length], "image 2").decode()


@pytest.mark.filterwarnings("error")
def test_the_size_is_judged_from_the_header_and_pillows_settings_stay():
    settings = PIL.Image.MAX_IMAGE_PIXELS, PIL.ImageFile.LOAD_TRUNCATED_IMAGES
    assert Image.of_bytes(blank_png(10_000, 5000), "it").size == (10_000, 5000)
    for size in [(10_000, 5001), (10_000, 10_000), (2**31 - 1, 2**31 - 1)]:
        with pytest.raises(InputError, match=r"^image 2 has more than 50 megapixels"):
            Image.of_bytes(blank_png(*size), "image 2")
    assert settings == (PIL.Image.MAX_IMAGE_PIXELS, PIL.ImageFile.LOAD_TRUNCATED_IMAGES)


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "ICO", "EPS"])
def test_another_format_is_refused(kind):
    with pytest.raises(InputError, match="not a PNG, JPEG, WebP or GIF"):
        Image.of_bytes(saved(noise(), kind), "it")


def test_a_path_that_cannot_be_read_is_named_unless_it_looks_like_data(tmp_path):
    with pytest.raises(InputError, match=r"cannot read image 1 from .*absent\.png: No such file"):
        Image.of_file(tmp_path / "absent.png", "image 1")
    with pytest.raises(InputError, match=r"^cannot read image 1: File name too long"):
        Image.of_file("A" * 5000, "image 1")
