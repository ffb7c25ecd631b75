"""Decoding, preprocessing, lists, folders and image labels, against Pillow."""

import json
import struct
import zlib

import numpy as np
import pytest
from batches import assert_mentions, read, refusal
from numpy.testing import assert_allclose, assert_array_equal
from pictures import ANY_SIZE, SMALL, noise, save, save_flat
from PIL import Image, ImageOps

FILTERS = ["bilinear", "bicubic", "lanczos", "nearest"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


@pytest.fixture
def mixed(folder):
    """Noise, the hardest case for a filter, in many shapes."""
    sizes = [(1, 1), (3, 70), (24, 24), (24, 29), (31, 24), (257, 190), (20, 13), (51, 77)]
    images = [noise(*size, "L" if index % 3 == 2 else "RGB") for index, size in enumerate(sizes)]
    for index, image in enumerate(images):
        save(image, folder / f"{index}.png")
    return [image.convert("RGB") for image in images]


def png_bytes(width, height, depth, colour_type, interlaced, scanlines):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBB2xB", width, height, depth, colour_type, interlaced)
    body = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(scanlines)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + body


def interlaced_16_bit_png():
    """Pillow reads such a file, but cannot write one."""
    pixels = np.random.default_rng(0).integers(0, 65536, (9, 11, 3)).astype(">u2")
    adam7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    passes = [pixels[y::down, x::across] for y, x, down, across in [*adam7, (1, 0, 2, 1)]]
    return png_bytes(11, 9, 16, 2, 1, b"".join(b"\0" + r.tobytes() for p in passes for r in p))


def test_every_kind_of_image_decodes_as_in_pillow(folder):
    image = noise(37, 29)
    for mode in ["L", "RGB", "CMYK"]:
        save(noise(37, 29, mode), folder / f"{mode}.JPG")
    for mode in ["1", "L", "LA", "RGB", "RGBA"]:
        save(noise(37, 29, mode), folder / f"{mode}.png")
    save(image, folder / "progressive.jpeg", progressive=True, subsampling=0)
    save(image, folder / "really-png.jpg", format="PNG")
    save(image, folder / "no-extension", format="JPEG")
    save(image.quantize(200), folder / "palette.png", transparency=3)
    save(image.quantize(4), folder / "two-bit.png", bits=2)
    (folder / "interlaced.png").write_bytes(interlaced_16_bit_png())
    # The last byte of the Adobe segment says that the channels are YCCK.
    cmyk = bytearray((folder / "CMYK.JPG").read_bytes())
    cmyk[cmyk.index(b"Adobe") + 11] = 2
    (folder / "ycck.jpg").write_bytes(cmyk)

    paths = sorted(folder.iterdir())
    for path, (pixels,) in zip(paths, read(folder, ANY_SIZE).each("inputs/x"), strict=True):
        with Image.open(path) as expected:
            assert_array_equal(pixels, expected.convert("RGB"), err_msg=path.name)


def test_16_bit_grey_keeps_its_high_byte(folder):
    levels = np.array([[0, 255, 256, 65535]], "u2")
    save(Image.fromarray(levels), folder / "a.png")
    assert_array_equal(read(folder, ANY_SIZE).x[0, :, :, 0], levels >> 8)


def assert_close_to_pillow(pixels, expected, interpolation):
    difference = np.abs(pixels.astype(int) - np.array(expected))
    assert difference.max() <= (0 if interpolation == "nearest" else 1)


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("size", [(24, 24), (7, 90), (300, 5)])
def test_stretching_agrees_with_pillow(folder, mixed, interpolation, size):
    pixels = read(folder, ANY_SIZE, resize=size, interpolation=interpolation).x
    resample = Image.Resampling[interpolation.upper()]
    assert_close_to_pillow(pixels, [i.resize(size[::-1], resample) for i in mixed], interpolation)


@pytest.mark.parametrize("interpolation", FILTERS)
def test_short_side_and_crop_round_as_in_torchvision(folder, mixed, interpolation):
    expected = []
    for image in mixed:
        width, height = (int(24 * side / min(image.size)) for side in image.size)
        left, top = round((width - 20) / 2), round((height - 21) / 2)
        resized = image.resize((width, height), Image.Resampling[interpolation.upper()])
        expected.append(resized.crop((left, top, left + 20, top + 21)))
    pixels = read(folder, ANY_SIZE, resize=24, crop=(21, 20), interpolation=interpolation).x
    assert_close_to_pillow(pixels, expected, interpolation)


def test_a_crop_larger_than_the_image_pads_it(folder):
    save(noise(3, 4), folder / "a.png")
    assert_array_equal(
        read(folder, ANY_SIZE, crop=6).x[0], ImageOps.expand(noise(3, 4), (1, 1, 2, 1))
    )


def test_letterbox_and_its_geometry(folder):
    save(noise(40, 22), folder / "a.png")
    expected = Image.new("RGB", (20, 20), (114,) * 3)
    expected.paste(noise(40, 22).resize((20, 11), Image.Resampling.BILINEAR), (0, 4))
    for inputs, size in [(ANY_SIZE, {"resize": 20}), ("x:uint8:-1,20,20,3", {})]:
        batches = read(folder, inputs, fit="letterbox", pad_value=114, **size)
        assert_close_to_pillow(batches.x, [expected], "bilinear")
        assert_array_equal(batches.joined("labels/image_geometry"), [[40, 22, 0.5, 0.5, 0, 4]])


def test_channels_layout_and_normalization(folder):
    save(noise(5, 4), folder / "a.png")
    rgb = np.array([noise(5, 4)])
    mean, std = (0.1, 0.2, 0.3), (0.5, 1, 2)
    values = read(folder, "x:float32:-1,3,4,5", channels="bgr", mean=mean, std=std).x
    assert_allclose(values, ((rgb[..., ::-1] / 255 - mean) / std).transpose(0, 3, 1, 2), rtol=1e-6)
    values = read(folder, "x:float16:-1,-1,-1,-1", layout="nhwc", scale=2, mean=100).x
    assert_array_equal(values, (rgb * 2.0 - 100).astype("f2"), strict=True)
    assert_array_equal(read(folder, "x:uint8:-1,1,4,5").x[0, 0], noise(5, 4).convert("L"))
    assert "scale: 1" in read(folder, "x:float32:-1,3,4,5", mean=127.5).output


@pytest.mark.parametrize(
    ("inputs", "options", "parts"),
    [
        (SMALL, {"crop": 5}, ["[?, 5, 5, 3]", "[?, 4, 4, 3]"]),
        (SMALL, {"channels": "gray"}, ["[?, 4, 4, 1]", "`channels`"]),
        (SMALL, {"resize": 4}, ["1.png", "add `crop`"]),
        (SMALL, {"mean": (1, 2)}, ["`mean` has 2 values"]),
        (SMALL, {"std": 0}, ["`std`"]),
        (SMALL, {"scale": 0.5}, ["0.5", "uint8"]),
        (SMALL, {"mask": "m"}, ["`mask:`"]),
        (ANY_SIZE, {"batch_size": 2}, ["1.png", "0.png", "batch_size to 1"]),
        (ANY_SIZE, {"fit": "letterbox"}, ["resize"]),
        (ANY_SIZE, {"resize": 10**6}, ["`resize`", "134217728"]),
        ("x:int64:-1,128", {}, ["[?, 128]", ".npz"]),
        ([SMALL, "size:float32:-1,2"], {}, ["size", "`inputs:`"]),
    ],
)
def test_preprocessing_that_does_not_fit(folder, mixed, inputs, options, parts):
    assert_mentions(refusal(folder, inputs, **options), *parts)


@pytest.fixture
def listing(tmp_path):
    """Writes a list beside images whose grey levels are 1 and 2."""
    for name in ["sub/a.jpg", "a", "a.jpg copy.png"]:
        save_flat(tmp_path / name, 1)
    for name in ["my b 2.PNG", 'é, "b"; #2.png', "b c"]:
        save_flat(tmp_path / name, 2)

    def write(text, encoding="utf-8"):
        (tmp_path / "list.txt").write_bytes(text.encode(encoding))
        return tmp_path / "list.txt"

    return write


@pytest.mark.parametrize(
    "text",
    [
        "sub/a.jpg 7\nmy b 2.PNG 8",
        "\ufeffsub/a.jpg 7\r\n\r\n  # note\r\nmy b 2.PNG   8  \r\n",
        "sub\\a.jpg\t7\rmy b 2.PNG\t8\r",
        "image,label\nsub/a.jpg,7\n,\nmy b 2.PNG, 8.0,,\n",
        'My images\n"file name";"class"\n"sub/a.jpg";"7"\n"é, ""b""; #2.png";"8"\n',
        './sub/a.jpg 7 # a cat\né, "b"; #2.png 8',
        "a 7\nb c 8",
        "a.jpg copy.png 7\nb c,8",
    ],
)
def test_lists_as_people_write_them(listing, text):
    batches = read(listing(text), SMALL)
    assert batches.x[:, 0, 0, 0].tolist() == [1, 2]
    assert_array_equal(batches.labels, np.array([7, 8]), strict=True)


def test_lists_without_labels_or_with_real_ones(listing):
    batches = read(listing("path\nsub/a.jpg\nmy b 2.PNG\n"), SMALL)
    assert batches.x[:, 0, 0, 0].tolist() == [1, 2]
    assert "0/labels/labels" not in batches.arrays
    batches = read(listing("a 1\n\na -0.5\n"), SMALL, batch_size=1)
    assert [labels.dtype for labels in batches.each("labels/labels")] == ["f8", "f8"]
    assert batches.output.splitlines() == ["list.txt:1", "list.txt:3"]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("\r\nsub/a.jpg cat\r\nsub/a.jpg dog", ["list.txt:2", "cat", "class index"]),
        ("sub/a.jpg 1\nsub/a.jpg", ["list.txt:2", "no label", "list.txt:1"]),
        ("sub/a.jpg 1 2", ["list.txt:1", "1 2"]),
        ("sub/a.jpg;0,5", ["list.txt:1", "0,5"]),
        ("gone.jpg 1\nsub/a.jpg 1", ["list.txt:1", "gone.jpg", "relative to the list"]),
        ("7 sub/a.jpg", ["list.txt:1", "`image label`"]),
        ("# nothing\n", ["no images"]),
        ("list.txt 1", ["list.txt:1", "not JPEG, PNG"]),
    ],
)
def test_bad_lists(listing, text, parts):
    assert_mentions(refusal(listing(text), SMALL), *parts)


def test_a_utf16_list_is_named_as_such(listing):
    assert_mentions(refusal(listing("a 1", "utf-16"), SMALL), "list.txt:1", "save it as UTF-8")


def test_truncated_and_huge_images_name_the_file_and_line(listing, tmp_path):
    save(noise(64, 64), tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-200])
    (tmp_path / "huge.png").write_bytes(png_bytes(60000, 60000, 8, 2, 0, b""))
    assert_mentions(refusal(listing("a 1\ncut.jpg 2"), SMALL), "list.txt:2: cut.jpg", "truncated")
    assert_mentions(refusal(listing("huge.png"), SMALL), "list.txt:1: huge.png", "limit")


def test_class_folders(folder):
    names = ["Zebra/b.JPG", "ant/10.png", "ant/9.png", "ant/0/deep.png", "ant b/a.png"]
    for level, name in enumerate(names):
        save_flat(folder / name, level)
    for name in ["ant/._9.png", ".cache/a.png", "__MACOSX/ant/a.png"]:
        save_flat(folder / name, 99)
    for name in ["ant/Thumbs.db", "README", "ant/notes.txt"]:
        (folder / name).write_text("text")
    batches = read(folder, SMALL)
    assert batches.x[:, 0, 0, 0].tolist() == [0, 1, 2, 3, 4]
    assert batches.labels.tolist() == [0, 1, 1, 1, 2]


def test_folders_that_may_mislead(folder):
    assert "no JPEG" in refusal(folder, SMALL)
    (folder / "0").mkdir()
    for name in ["1", "2", "10"]:
        save_flat(folder / name / "a.png", 0)
    assert "count as classes: 0" in read(folder, SMALL).output
    save_flat(folder / "stray.png", 0)
    assert "stray.png" in refusal(folder, SMALL)
    (folder / "1" / "loop").symlink_to(folder)
    assert "leads back" in refusal(folder, SMALL)


def test_coco_boxes(folder, tmp_path):
    for name in ["a.png", "b.png", "c.png"]:
        save_flat(folder / name, 0)
    outline = {"segmentation": {"counts": [1, 2], "id": 5}}
    coco = {
        "info": {"version": {"id": 1}},
        "annotations": [
            {"image_id": 4, "category_id": 90, "bbox": [1, 2, 3, 4], "area": 5.5, "iscrowd": 1},
            {"image_id": "a", "category_id": 7, "bbox": [0.5, 0, 2, 3], **outline},
        ],
        "images": [
            {"id": 4, "file_name": "val\\c.png"},
            {"id": "a", "file_name": "images/a.png"},
            {"id": 5, "file_name": "other/a.png"},
            {"id": 6, "file_name": "b.png"},
        ],
        "categories": [{"id": 90}, {"id": 7}, {"id": 10}],
    }
    path = tmp_path / "coco.json"
    path.write_text(json.dumps(coco))
    boxes = [[0, 0.5, 0, 2, 3, 0, 0, 6], [2, 1, 2, 3, 4, 2, 1, 5.5]]
    assert_array_equal(read(folder, SMALL, labels=path).labels, boxes)
    assert read(folder, SMALL, labels=path, batch_size=1).each("labels/labels")[1].shape == (0, 8)

    path.write_text(json.dumps({**coco, "images": coco["images"][:3]}))
    assert_mentions(refusal(folder, SMALL, labels=path), "coco.json", "b.png")
    path.write_text(json.dumps({**coco, "categories": [{"id": 7}]}))
    assert_mentions(refusal(folder, SMALL, labels=path), "annotations[0]", "category_id")
    path.write_text(json.dumps(coco)[:-9])
    assert "truncated" in refusal(folder, SMALL, labels=path)


@pytest.mark.parametrize("mode", ["P", "L", "I;16"])
def test_masks_follow_their_images(folder, tmp_path, listing, mode):
    mask = noise(41, 22, mode)
    if mode == "P":
        mask.putpalette(np.random.default_rng(0).bytes(768))
    save(noise(41, 22), folder / "a.v2.jpg")
    save(mask, tmp_path / "masks" / "a.v2.png")
    expected = np.full((1, 20, 20), 255)
    classes = Image.fromarray(np.array(mask).astype("i4"))
    expected[0, 4:15] = classes.resize((20, 11), Image.Resampling.NEAREST)

    options = {"resize": 20, "fit": "letterbox", "interpolation": "bicubic"}
    in_folder = read(folder, ANY_SIZE, labels="masks", **options)
    assert_array_equal(in_folder.labels, expected, strict=True)
    listed = read(listing("images/a.v2.jpg masks/a.v2.png"), ANY_SIZE, **options)
    assert_array_equal(listed.labels, expected, strict=True)


def test_bad_masks(folder, tmp_path):
    save(noise(5, 4), folder / "a.png")
    (tmp_path / "masks").mkdir()
    assert_mentions(refusal(folder, SMALL, labels="masks"), "masks/a.png", "no such file")
    for mask, cause in [(noise(5, 4), "colour"), (noise(4, 5, "L"), "4 wide and 5 high")]:
        save(mask, tmp_path / "masks" / "a.png")
        assert_mentions(refusal(folder, SMALL, labels="masks"), "masks/a.png", cause)
