"""WebP, BMP and TIFF files, and EXIF orientation, against Pillow."""

import io
import json
import struct

import numpy as np
import pytest
from batches import assert_mentions, read, refusal
from numpy.testing import assert_array_equal
from pictures import ANY_SIZE, SMALL, noise, save, save_flat
from PIL import Image, ImageOps, PngImagePlugin

ORIENTATIONS = range(1, 9)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


def encoded(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def exif(orientation, endian=">"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x010F] = "a camera"
    tags[0x0112] = orientation
    return tags


def assert_as_in_pillow(folder, within=0):
    paths = sorted(folder.iterdir())
    for path, (pixels,) in zip(paths, read(folder, ANY_SIZE).each("inputs/x"), strict=True):
        with Image.open(io.BytesIO(path.read_bytes())) as image:
            expected = np.array(ImageOps.exif_transpose(image).convert("RGB"), int)
        assert pixels.shape == expected.shape, path.name
        assert np.abs(pixels - expected).max() <= within, path.name


def test_webp(folder):
    for mode in ["RGB", "RGBA", "L"]:
        save(noise(37, 29, mode), folder / f"{mode}.webp")
        save(noise(37, 29, mode), folder / f"{mode}-lossless.WEBP", lossless=True)
    save(noise(9, 7), folder / "moving.webp", save_all=True, append_images=[noise(9, 7).rotate(9)])
    assert_as_in_pillow(folder)


def bmp(width, height, depth, rows, compression=0, extension=b"", after=b""):
    info = struct.pack("<IiiHHI20x", 40 + len(extension), width, height, 1, depth, compression)
    offset = 14 + len(info) + len(extension)
    header = struct.pack("<2sI4xI", b"BM", offset + len(rows) + len(after), offset)
    return header + info + extension + rows + after


def test_bmp(folder):
    for mode in ["1", "L", "RGB", "RGBA"]:
        save(noise(37, 29, mode), folder / f"{mode}.bmp")
    for colours in [1, 2, 200]:
        save(noise(37, 29).quantize(colours), folder / f"palette-{colours}.BMP")
    inverted = bytearray((folder / "1.bmp").read_bytes())
    inverted[54:62] = inverted[58:62] + inverted[54:58]
    (folder / "inverted.bmp").write_bytes(inverted)
    rows = np.random.default_rng(0).bytes(4 * 3 * 4)
    masks = struct.pack("<4I", 0xFF0000, 0xFF00, 0xFF, 0xFF000000).ljust(84, b"\0")
    (folder / "bit-fields.bmp").write_bytes(bmp(4, 3, 32, rows, 3, masks))
    (folder / "top-down.bmp").write_bytes(bmp(4, -4, 24, rows))
    (folder / "padded.bmp").write_bytes(bmp(4, 4, 24, rows, after=b"\0\0"))
    assert_as_in_pillow(folder)


def test_tiff(folder):
    for mode in ["1", "L", "LA", "RGB", "RGBA"]:
        save(noise(37, 29, mode), folder / f"{mode}.tif")
    for compression in ["tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg"]:
        save(noise(37, 29), folder / f"{compression}.TIFF", compression=compression)
    save(noise(37, 29, "1"), folder / "fax.tif", compression="group4")
    save(noise(37, 29).quantize(200), folder / "palette.tif")
    save(noise(37, 29), folder / "strips.tif", compression="tiff_lzw", strip_size=300)
    save(noise(37, 29), folder / "big.tif", big_tiff=True)
    save(noise(9, 7), folder / "pages.tif", save_all=True, append_images=[noise(3, 3)])
    straight = encoded(noise(37, 29, "RGBA"), "TIFF")
    tag = struct.pack("<HHI", 338, 3, 1)
    assert tag + b"\2" in straight
    (folder / "premultiplied.tif").write_bytes(straight.replace(tag + b"\2", tag + b"\1"))
    assert_as_in_pillow(folder)
    save(noise(37, 29, "CMYK"), folder / "CMYK.tif")
    assert_as_in_pillow(folder, within=1)


def test_16_bit_grey_tiff_keeps_its_high_byte(folder):
    levels = np.array([[0, 255, 256, 65535]], "u2")
    save(Image.fromarray(levels), folder / "a.tif")
    assert_array_equal(read(folder, ANY_SIZE).x[0, :, :, 0], levels >> 8)


def huge_tiff():
    data = encoded(noise(4, 4), "TIFF")
    for tag in [256, 257]:
        data = data.replace(*(struct.pack("<HHII", tag, 4, 1, side) for side in [4, 60000]))
    return data


def huge_webp():
    data = bytearray(encoded(noise(4, 4), "WEBP", lossless=True))
    data[21:25] = struct.pack("<I", 2**28 - 1)
    return data


UNREADABLE = {
    "cut.webp": (lambda: encoded(noise(64, 64), "WEBP")[:-200], "truncated"),
    "cut.bmp": (lambda: encoded(noise(64, 64), "BMP")[:-200], "truncated"),
    "cut.tif": (lambda: encoded(noise(64, 64), "TIFF")[:-200], "truncated"),
    "huge.webp": (huge_webp, "limit"),
    "huge.bmp": (lambda: bmp(60000, -60000, 24, b""), "limit"),
    "huge.tif": (huge_tiff, "limit"),
    "16-bit.bmp": (lambda: bmp(2, 2, 16, bytes(8)), "16-bit"),
    "float.tif": (lambda: encoded(noise(4, 4, "F"), "TIFF"), "floating-point"),
    "empty.webp": (lambda: b"", "empty"),
    "b.gif": (lambda: encoded(noise(4, 4), "GIF"), "convert"),
    "b.HEIC": (lambda: b"", "convert"),
    "gif-inside.jpg": (lambda: encoded(noise(4, 4), "GIF"), "convert"),
    "no-extension": (lambda: encoded(noise(4, 4), "AVIF"), "convert"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_image_that_cannot_be_read_is_an_error(folder, name):
    content, cause = UNREADABLE[name]
    save_flat(folder / "a.png", 0)
    (folder / name).write_bytes(content())
    assert_mentions(refusal(folder, SMALL), name, cause)


def test_a_list_that_starts_like_a_bmp_is_a_list(tmp_path):
    save_flat(tmp_path / "BMW" / "a long name.png", 5)
    (tmp_path / "list.txt").write_text("BMW/a long name.png 3\n")
    assert read(tmp_path / "list.txt", SMALL).labels.tolist() == [3]


@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "tif"])
def test_images_are_stood_upright(folder, extension):
    for orientation in [0, *ORIENTATIONS, 9][extension == "tif" :]:
        tags = exif(orientation, "<>"[orientation % 2])
        save(noise(7, 5), folder / f"{orientation}.{extension}", exif=tags)
    assert_as_in_pillow(folder)
    stored = read(folder, ANY_SIZE, exif=False).x
    with Image.open(folder / f"1.{extension}") as upright:
        assert_array_equal(stored, [upright.convert("RGB")] * len(stored))


def test_orientation_in_other_places(folder):
    image = noise(7, 5)
    save(image, folder / "xmp.jpg", xmp=b'<x tiff:Orientation="6"/>')
    save(image, folder / "both.jpg", xmp=b'<x tiff:Orientation="6"/>', exif=exif(3))
    save(image, folder / "xmp.webp", xmp=b"<tiff:Orientation>8</tiff:Orientation>")
    block = exif(6).tobytes()
    digits = f"{block[:20].hex()}\n{block[20:].hex()}\n"
    texts = {
        "XML:com.adobe.xmp": '<x tiff:Orientation="5"/>',
        "Raw profile type exif": f"\nexif\n{len(block):8}\n{digits}",
    }
    for key, text in texts.items():
        info = PngImagePlugin.PngInfo()
        info.add_text(key, text, zip=True)
        save(image, folder / f"{key[:3]}.png", pnginfo=info)
    data = encoded(image, "PNG", exif=exif(6))
    start, end = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
    (folder / "last.png").write_bytes(data[:start] + data[end:-12] + data[start:end] + data[-12:])
    assert_as_in_pillow(folder)
    assert [x.shape[1] for x in read(folder, ANY_SIZE).each("inputs/x")].count(7) == 5


@pytest.fixture
def marked(folder, tmp_path):
    """marked(orientation, on_upright) saves an image with a white box, its mask and its box."""

    def write(orientation, on_upright, width=9, states_size=True):
        pixels = np.zeros((6, width), "u1")
        pixels[1:3, 2:5] = 255
        save(Image.fromarray(pixels), folder / "a.png", exif=exif(orientation))
        with Image.open(folder / "a.png") as image:
            drawn = Image.fromarray(
                np.array(ImageOps.exif_transpose(image) if on_upright else image)
            )
        save(drawn, tmp_path / "masks" / "a.png")
        left, top, right, bottom = drawn.getbbox()
        size = {"width": drawn.width, "height": drawn.height} if states_size else {}
        box = [left, top, right - left, bottom - top]
        coco = {
            "images": [{"id": 1, "file_name": "a.png", **size}],
            "annotations": [{"image_id": 1, "category_id": 1, "bbox": box}],
            "categories": [{"id": 1}],
        }
        (tmp_path / "coco.json").write_text(json.dumps(coco))

    return write


def assert_labels_lie_on_the_mark(folder, **options):
    batches = read(folder, ANY_SIZE, labels="masks", **options)
    assert_array_equal(batches.labels, batches.x[..., 0])
    left, top, right, bottom = Image.fromarray(batches.x[0]).getbbox()
    (box,) = read(folder, ANY_SIZE, labels="coco.json", **options).labels
    assert box[1:5].tolist() == [left, top, right - left, bottom - top]


@pytest.mark.parametrize("on_upright", [False, True])
@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
def test_labels_whose_size_shows_how_they_were_drawn(folder, marked, orientation, on_upright):
    marked(orientation, on_upright)
    assert_labels_lie_on_the_mark(folder)


@pytest.mark.parametrize("on_upright", [False, True])
@pytest.mark.parametrize(("orientation", "width"), [(2, 9), (3, 9), (4, 9), (6, 6)])
def test_labels_that_fit_either_way_need_a_word(folder, marked, orientation, width, on_upright):
    marked(orientation, on_upright, width)
    for labels in ["masks", "coco.json"]:
        assert_mentions(refusal(folder, ANY_SIZE, labels=labels), "a.png", "`exif: true`")
    assert_labels_lie_on_the_mark(folder, exif=on_upright)


def test_a_mask_with_an_orientation_of_its_own(folder, tmp_path):
    for place in [folder, tmp_path / "masks"]:
        save(noise(5, 4, "L"), place / "a.png", exif=exif(3))
    assert_array_equal(
        read(folder, ANY_SIZE, labels="masks").labels[0], noise(5, 4, "L").rotate(180)
    )


def test_labels_that_do_not_fit(folder, marked):
    marked(6, on_upright=True, states_size=False)
    assert "`exif: true`" in refusal(folder, ANY_SIZE, labels="coco.json")
    marked(6, on_upright=True)
    for labels in ["masks", "coco.json"]:
        assert "remove `exif: false`" in refusal(folder, ANY_SIZE, labels=labels, exif=False)
    save(noise(12, 18), folder / "a.png")
    assert_mentions(refusal(folder, ANY_SIZE, labels="coco.json"), "6 wide and 9 high", "12 wide")
