"""`wring init` prints a recipe that `wring run` takes as it is."""

import json
import shutil

import numpy as np
import pytest
import yaml
from checkout import ROOT
from packing import widened_folder, write_text
from PIL import Image
from sounds import speak, write_recognizer

COLOURS = {"red": (200, 120, 120), "green": (120, 200, 120), "blue": (120, 120, 200)}
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@pytest.fixture
def init(wring):
    return lambda *arguments: yaml.safe_load(wring("init", *arguments).stdout)


@pytest.fixture
def init_and_run(wring, tmp_path):
    """Gives the recipe and its report. The recipe is saved in another folder."""

    def run(*arguments, ranks=None):
        text = wring("init", *arguments, ranks=ranks).stdout
        assert len(text.splitlines()) < 25
        (tmp_path / "elsewhere").mkdir(exist_ok=True)
        (tmp_path / "elsewhere/recipe.yaml").write_text(text)
        wring("run", "elsewhere/recipe.yaml")
        report = json.loads((tmp_path / "elsewhere/out/recipe/report.json").read_text())
        assert any(metric["passed"] for metric in report["metrics"])
        return yaml.safe_load(text), report

    return run


def write_images(folder, names=COLOURS):
    random = np.random.default_rng(0)
    for name, colour in zip(names, COLOURS.values(), strict=False):
        (folder / name).mkdir(parents=True)
        for number in range(8):
            pixels = np.clip(colour + random.normal(0, 15, (12, 16, 3)), 0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.PNG")
    (folder / "notes.txt").write_text("taken on Tuesday")
    return folder


@pytest.fixture
def write_classifier(write_model, tmp_path):
    """Its classes are red, green and blue; `order` puts them in another."""

    def write(folder="model", size="H, W", order=(0, 1, 2), bias=(0, 0, 0), **files):
        (tmp_path / folder).mkdir()
        for name, content in files.items():
            (tmp_path / folder / f"{name}.json").write_text(json.dumps(content))
        return write_model(
            f"""g (float[N, 3, {size}] image) => (float[N, 3] scores) {{
                [mix] a = Conv(image, w) b = GlobalAveragePool(a) c = Flatten(b)
                [head] scores = Gemm<transB = 1>(c, v, bias)
            }}""",
            {"w": np.eye(3, dtype=np.float32)[..., None, None], "bias": np.float32(bias)}
            | {"v": np.eye(3, dtype=np.float32)[list(order)]},
            name=f"{folder}/model.onnx",
        )

    return write


@pytest.mark.parametrize("name", ["plain", 'it\'s "a: #b", {c} \\ é\u200b\n- ~'])
def test_an_onnx_classifier_and_an_image_folder(name, init_and_run, write_classifier, tmp_path):
    model = write_classifier(
        name,
        size="8, 8",
        preprocessor_config={"size": 8, "image_mean": [0.5] * 3, "image_std": [0.25] * 3},
        config={"id2label": {"0": "red", "1": "green", "2": "no"}},
    )
    write_images(tmp_path / name / "images", ["red", "green", "no"])
    recipe, report = init_and_run(f"{name}/model.onnx", f"{name}/images", ranks=2)
    assert recipe["model"] == str(model)
    assert recipe["data"]["preprocess"] == {"resize": [8, 8], "mean": [0.5] * 3, "std": [0.25] * 3}
    assert recipe["data"]["classes"] == ["red", "green", "no"]
    assert (report["metric"]["name"], report["metric"]["compressed"]) == ("top1", 1)


def test_a_paddle_model(init_and_run, tmp_path):
    """It declares 8 by 8, which gives way to the published size."""
    shutil.copytree(ROOT / "tests/e2e/paddle/v3/classifier", tmp_path / "model")
    (tmp_path / "model/inference.yml").write_text(
        """PreProcess:
          transform_ops:
          - ResizeImage: {resize_short: 12}
          - CropImage: {size: 10}
          - NormalizeImage: {mean: [0.4, 0.5, 0.6], std: [0.2, 0.2, 0.2], scale: 1./255., order: ''}
          - ToCHWImage: null"""
    )
    recipe, _ = init_and_run("model", write_images(tmp_path / "images"))
    wanted = {"resize": 12, "crop": 10, "mean": [0.4, 0.5, 0.6], "std": [0.2] * 3}
    assert recipe["data"]["preprocess"] == wanted
    assert recipe["evaluate"] == "agreement"  # three folders do not tell its ten classes
    assert (tmp_path / "elsewhere/out/recipe/inference.pdiparams").exists()


@pytest.mark.parametrize("has_text", [False, True])
def test_a_hugging_face_language_model(has_text, init_and_run, tmp_path):
    model = widened_folder(tmp_path / "llama", "llama", 4)
    data = [write_text(tmp_path / "corpus.txt", 0)] if has_text else []
    _, report = init_and_run(model, *data)
    assert (report["metric"]["name"], report["metric"]["passed"]) == ("kl", True)
    assert (tmp_path / "elsewhere/out/recipe/config.json").exists()


def test_a_recognizer_and_a_folder_of_splits(init_and_run, write_model, tmp_path):
    model = write_recognizer(write_model, tmp_path / "model")
    for split, text in [("train", "A COLD WET BED"), ("test", "THE OLD CAT")]:
        speak(tmp_path / f"speech/{split}/a.wav", text).with_suffix(".txt").write_text(text)
    recipe, report = init_and_run(model, "speech")
    assert recipe["data"]["eval"]["path"] == str(tmp_path / "speech/test")
    assert (report["metric"]["name"], report["metric"]["compressed"]) == ("wer", 0)


@pytest.mark.parametrize("data", [[], ["data.npz"]])
def test_arrays_or_no_data(data, init_and_run, classifier):
    recipe, _ = init_and_run("model.onnx", *data)
    assert list(recipe["steps"][0]) == ["quantize" if data else "quantize_weights"]


@pytest.mark.parametrize(
    ("files", "taken", "held_out"), [([], 30, 30), ([10] * 6, 30, 30), ([60], 256, 60)]
)
def test_one_path_is_divided_if_it_can_be(files, taken, held_out, init_and_run, classifier):
    """`files` are the sizes of a folder's batches."""
    images = np.random.default_rng(0).standard_normal((60, 3, 8, 8)).astype(np.float32)
    np.savez(classifier.folder / "all.npz", image=images)
    (classifier.folder / "batches").mkdir()
    for number, size in enumerate(files):
        np.savez(classifier.folder / f"batches/{number}.npz", image=images[number * size :][:size])
    recipe, report = init_and_run("model.onnx", "batches" if files else "all.npz")
    assert (recipe["data"]["calibration"]["limit"], report["eval_samples"]) == (taken, held_out)
    assert report["eval_shared_with"] == ("calibration" if held_out == 60 else None)


def test_idx_images_get_the_published_preprocessing(init, tmp_path):
    shutil.copy(ROOT / "configs/quickstart/model.onnx", tmp_path)
    config = {"size": 28, "image_mean": [0.286], "image_std": [0.353]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    data = init("model.onnx", ROOT / "configs/quickstart/eval-images.idx.gz")["data"]
    assert data["preprocess"] == {"resize": [28, 28], "mean": [0.286], "std": [0.353]}


# As microsoft/resnet-50, facebook/dinov2-small, timm/resnet18.a1_in1k and MobileViT have them.
MEAN_AND_STD = {"image_mean": IMAGENET["mean"], "image_std": IMAGENET["std"]}
BICUBIC = {"crop": 224, "interpolation": "bicubic"} | IMAGENET
PUBLISHED = [
    (
        {"feature_extractor_type": "ConvNextFeatureExtractor", "crop_pct": 0.875, "size": 224}
        | {"resample": 3, **MEAN_AND_STD},
        {"resize": 256, **BICUBIC},
    ),
    (
        {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 256}, "resample": 3}
        | {"crop_size": {"height": 224, "width": 224}, "rescale_factor": 1 / 255, **MEAN_AND_STD},
        {"resize": 256, **BICUBIC},
    ),
    (
        {
            "pretrained_cfg": {"input_size": [3, 224, 224], "crop_pct": 0.95}
            | {"interpolation": "bicubic", **IMAGENET}
        },
        {"resize": 235, **BICUBIC},
    ),
    (
        {"feature_extractor_type": "MobileViTFeatureExtractor", "size": 288, "crop_size": 256},
        {"resize": 288, "crop": 256, "channels": "bgr"},
    ),
]


@pytest.mark.parametrize(("content", "wanted"), PUBLISHED)
def test_preprocessing_is_the_published_one(content, wanted, init, write_classifier, tmp_path):
    file = "config" if "pretrained_cfg" in content else "preprocessor_config"
    model = write_classifier(order=(2, 1, 0) if "mean" in wanted else (0, 1, 2), **{file: content})
    assert init(model, write_images(tmp_path / "images"))["data"]["preprocess"] == wanted


def test_with_no_such_file_the_labels_choose_and_the_recipe_says_so(
    wring, write_classifier, tmp_path
):
    # Only pixels of 0 to 255 outweigh this bias.
    model = write_classifier(size="8, 8", bias=(20, 0, 0))
    done = wring("init", model, write_images(tmp_path / "images", ["0", "1", "2"]))
    data = yaml.safe_load(done.stdout)["data"]
    assert (data["preprocess"], data["classes"]) == ({"resize": [8, 8], "scale": 1}, "numeric")
    assert "# A guess" in done.stdout and "is a guess" in done.stderr


def test_a_recipe_that_would_not_run_comes_with_the_cause(wring, write_classifier, tmp_path):
    model = write_classifier(order=(0, 2, 1), preprocessor_config={"size": 8})
    done = wring("init", model, write_images(tmp_path / "images"), status=2)
    assert "no better than guessing" in done.stderr
    assert yaml.safe_load(done.stdout)["data"]["classes"] == "bytewise"
    assert "no such file or folder" in wring("init", model, "nowhere", status=2).stderr
    (model.parent / "preprocessor_config.json").write_text('{"size": "large"}')
    assert "preprocessor_config.json" in wring("init", model, "images", status=2).stderr
