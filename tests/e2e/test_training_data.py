"""Shuffling and augmentation, against NumPy."""

import itertools
import struct
from collections import Counter

import numpy as np
import pytest
from batches import assert_mentions, read, refusal
from numpy.testing import assert_array_equal
from PIL import Image

PAIRS = "x:float32:-1,2"
BOTH = ("crop", "flip")


def save_counting(path, count, start=0):
    labels = np.arange(start, start + count)
    np.savez(path, x=np.stack([labels, -labels], 1).astype(np.float32), labels=labels)
    return path


def pixels(*shape):
    return np.random.default_rng(0).integers(1, 255, shape, np.uint8)


def views(image, size, margins=(0, 0), border=0):
    """Every crop of a padded [H, W, ...] image and its mirror image, by (top, left, mirrored)."""
    widths = [(margin, margin) for margin in margins] + [(0, 0)] * (image.ndim - 2)
    padded = np.pad(image, widths, constant_values=border)
    places = [range(padded.shape[axis] - size[axis] + 1) for axis in (0, 1)]
    return {
        (top, left, step < 0): padded[top : top + size[0], left : left + size[1]][:, ::step]
        for top, left, step in itertools.product(*places, (1, -1))
    }


def identify(image, candidates):
    (key,) = [key for key, view in candidates.items() if np.array_equal(view, image)]
    return key


@pytest.mark.parametrize("count", [1, 2, 7, 64, 1000])
def test_each_epoch_has_every_sample_once(tmp_path, count):
    data = read(save_counting(tmp_path / "a.npz", count), PAIRS, epochs=3, batch_size=48)
    epochs = data.labels.reshape(3, count)
    assert_array_equal(np.sort(epochs), np.tile(np.arange(count), (3, 1)))
    assert_array_equal(data.x[:, 0], data.labels)
    assert data.output.split()[1::2] == [f"labels[{label}]" for label in data.labels]
    assert count < 7 or len({tuple(order) for order in epochs}) == 3


def test_every_order_is_about_as_likely(tmp_path):
    data = read(save_counting(tmp_path / "a.npz", 4), PAIRS, epochs=1200)
    counts = np.array(list(Counter(map(tuple, data.labels.reshape(-1, 4))).values()))
    assert len(counts) == 24
    assert np.sum((counts - 50) ** 2 / 50) < 49.7  # chi-square's 99.9th percentile


def test_seed_limit_and_shuffle_choose_the_order(tmp_path):
    path = save_counting(tmp_path / "a.npz", 30)
    assert list(read(path, PAIRS, epochs=2, shuffle=0).labels) == [*range(30)] * 2
    orders = [list(read(path, PAIRS, epochs=1, seed=seed).labels) for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]
    kept = read(path, PAIRS, limit=9).labels
    assert_array_equal(np.sort(read(path, PAIRS, epochs=2, limit=9).labels.reshape(2, 9))[1], kept)


def test_a_fixed_batch_size_is_filled_with_the_last_sample(tmp_path):
    np.savez(tmp_path / "a.npz", x=pixels(5, 1, 8, 8), labels=np.arange(5))
    data = read(tmp_path / "a.npz", "x:uint8:3,1,8,8", epochs=1, at_once=3, augment=BOTH)
    assert data.joined("counts").tolist() == [0, 3, 3, 3, 2, 3]
    assert_array_equal(data.x[5], data.x[4])
    assert sorted(data.labels) == [*range(5)]


@pytest.mark.parametrize("kind", ["nchw", "nhwc", "nhw", "idx", "png", "folder"])
def test_shifts_and_flips_do_not_depend_on_how_a_batch_is_read(tmp_path, kind):
    images = pixels(6, 8, 16, 1)
    x = {"nhwc": images, "nhw": images[..., 0]}.get(kind, images.transpose(0, 3, 1, 2))
    path = tmp_path / ("data.npz" if kind.startswith("n") else "data")
    if kind == "idx":
        path.write_bytes(b"\0\0\x08\3" + struct.pack(">3i", 6, 8, 16) + images.tobytes())
    elif kind in ("png", "folder"):
        path.mkdir()
        for number, image in enumerate(images if kind == "png" else []):
            Image.fromarray(image[..., 0]).save(path / f"{number}.png")
        for number, part in enumerate(np.split(x, 2) if kind == "folder" else []):
            np.savez(path / f"{number}.npz", x=part)
    else:
        np.savez(path, x=x)
    np.save(tmp_path / "labels.npy", np.arange(6))
    spec = "x:uint8:-1," + ",".join(map(str, x.shape[1:]))
    options = {"epochs": 50, "labels": "labels.npy", "augment": BOTH}
    data = read(path, spec, **options)
    assert_array_equal(read(path, spec, **options, batch_size=5, at_once=2).x, data.x)

    candidates = [views(image[..., 0], (8, 16), margins=(1, 2)) for image in images]
    seen = [identify(x.squeeze(), candidates[n]) for x, n in zip(data.x, data.labels, strict=True)]
    assert set(seen) == set(candidates[0])
    assert len(set(seen[:6])) > 1


def test_a_crop_is_cut_anywhere_and_its_mask_follows(tmp_path):
    image, mask = pixels(7, 9, 3), pixels(7, 9) // 2
    Image.fromarray(image).save(tmp_path / "a.png")
    Image.fromarray(mask).save(tmp_path / "mask.png")
    (tmp_path / "list.txt").write_text("a.png mask.png\n" * 30)
    for size, margins in [((6, 6), (0, 0)), ((7, 9), (0, 1))]:
        data = read(tmp_path / "list.txt", "x:uint8:-1,-1,-1,3", epochs=5, crop=size, augment=BOTH)
        masks = views(mask, size, margins, border=255)
        seen = [identify(x, views(image, size, margins)) for x in data.x]
        assert set(seen) == set(masks)
        assert_array_equal(data.labels, [masks[key] for key in seen])

        # The geometry says where the middle of the pixel at (3, 4) went.
        _, _, scale_x, scale_y, left, top = data.joined("labels/image_geometry").T
        rows, columns = (3.5 * scale_y + top).astype(int), (4.5 * scale_x + left).astype(int)
        assert (data.x[np.arange(len(seen)), rows, columns] == image[3, 4]).all()


@pytest.mark.parametrize("augment, count", [("crop", 9), ("flip", 2)])
def test_arrays_of_labels_follow_their_images(tmp_path, augment, count):
    x = np.repeat(pixels(1, 3, 8, 8), 100, 0)
    np.savez(tmp_path / "a.npz", x=x, labels=x[:, 0], depth=x[:, :1] / 1.0, valid=x[:, 0] > 0)
    options = {"epochs": 1, "augment": augment, "label_array": "depth", "mask": "valid"}
    data = read(tmp_path / "a.npz", "x:uint8:-1,3,8,8", **options)
    assert len(np.unique(data.x, axis=0)) == count
    assert_array_equal(data.labels, np.where(data.x[:, 0] > 0, data.x[:, 0], 255))
    assert_array_equal(data.joined("labels/depth"), data.x[:, :1])
    assert_array_equal(data.joined("mask"), data.x[:, 0] > 0)


def test_what_cannot_be_augmented_is_refused(tmp_path):
    path = save_counting(tmp_path / "a.npz", 4)
    assert_mentions(refusal(path, PAIRS, epochs=1, augment="flip"), "a.npz", "`augment`", "remove")
    np.savez(path, x=pixels(2, 3, 8, 8), labels=pixels(2, 4, 4))
    message = refusal(path, "x:uint8:-1,3,8,8", epochs=1, augment="flip")
    assert_mentions(message, "'labels'", "4, 4]", "[1, 3, 8, 8]")


def test_images_that_shuffling_would_mix_must_have_one_size(tmp_path):
    (tmp_path / "images").mkdir()
    for number, side in enumerate([4, 4, 6, 6]):
        Image.fromarray(pixels(side, side)).save(tmp_path / "images" / f"{number}.png")
    arguments = tmp_path / "images", "x:uint8:-1,1,-1,-1"
    assert_mentions(refusal(*arguments, epochs=1, batch_size=2), "2.png", "0.png", "batch_size")
    assert len(read(*arguments, epochs=1).each("inputs/x")) == 4


def test_a_folder_is_shuffled_by_file_and_read_by_row(tmp_path):
    (tmp_path / "data").mkdir()
    files = [[0, 1, 2], [3], [4, 5, 6, 7, 8], [9, 10]]
    for number, labels in enumerate(files):
        save_counting(tmp_path / "data" / f"{number}.npz", len(labels), labels[0])
    whole = read(tmp_path / "data", PAIRS, epochs=6)
    batches = [list(labels) for labels in whole.each("labels/labels")]
    epochs = [batches[start : start + 4] for start in range(0, 24, 4)]
    assert all(sorted(epoch) == files for epoch in epochs)
    assert len({str(epoch) for epoch in epochs}) > 2

    parts = read(tmp_path / "data", [PAIRS, "one:int64:-1"], epochs=6, at_once=2, constant="one:1")
    assert_array_equal(parts.x, whole.x)
    assert_array_equal(parts.labels, whole.labels)
    assert len(parts.joined("inputs/one")) == len(whole.x)
    position = list(whole.labels).index(6)
    assert whole.output.splitlines()[position].endswith("2.npz: labels[2]")


def test_a_file_with_a_state_cannot_be_divided(tmp_path):
    (tmp_path / "data").mkdir()
    np.savez(tmp_path / "data" / "0.npz", x=np.ones((2, 2)), state=np.ones((2, 2, 5)))
    arguments = tmp_path / "data", [PAIRS, "state:float32:2,-1,5"]
    assert read(*arguments, epochs=1).joined("inputs/state").shape == (2, 2, 5)
    assert_mentions(refusal(*arguments, epochs=1, at_once=1), "0.npz: state", "one rank")
