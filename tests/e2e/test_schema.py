"""The schema allows what wring reads, and refuses the mistakes that an editor should mark."""

import json
import os
import re
import subprocess

import pytest
import yaml
from checkout import PROGRAM, ROOT
from jsonschema import Draft7Validator

RECIPES = [*ROOT.glob("configs/*.yaml"), ROOT / "configs/quickstart/recipe.yaml"]


def print_schema(*options):
    command = [os.environ.get("WRING_PROGRAM", PROGRAM), "schema", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    return done.stdout


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(print_schema())
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


def test_the_page_of_keys_is_current():
    remedy = "run: build/wring schema --markdown > docs/keys.md"
    assert (ROOT / "docs/keys.md").read_text() == print_schema("--markdown"), remedy


def test_every_shipped_recipe_is_valid(validator):
    assert len(RECIPES) > 20
    for path in RECIPES:
        assert validator.is_valid(yaml.safe_load(path.read_text())), path


def test_every_recipe_in_the_manual_is_valid(validator):
    count = 0
    for page in ROOT.glob("docs/*.md"):
        for text in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S):
            recipe = yaml.safe_load(text)
            if isinstance(recipe, dict) and recipe.keys() & {"steps", "data"}:
                count += 1
                assert validator.is_valid({"model": "m"} | recipe), f"{page}\n{text}"
    assert count > 10


@pytest.mark.parametrize(
    "text",
    [
        "steps: quantize",
        "steps: [quantize, {train: }, {prune: {}, }]",
        "steps: [{quantize: {exclude: head, overrides: {match: a, weight_bits: 4}, smooth: 0.5}}]",
        "steps: [{quantize: {scales: {a: 0.1, b: [1, 2], c: {min: 0, max: 1}}, tie: [[a, b]]}}]",
        "steps: [{quantize: {max_drop: 1e-2, max_float: 1/4, rounding: adaround, damping: 0.1}}]",
        "steps: [{sparsify: {pattern: '2:4', epochs: 1, optimizer: sgd, nesterov: 'yes'}}]",
        "steps: [{distill: {teacher: {name: big}, losses: [l2, {kind: l2, teacher: big}]}}]",
        "steps: [{search: {keep_size: 0.2, weight_bits: [4, 8], quantize: {calibrator: kl}}}]",
        "steps: [{prune: {sensitivity: {ratios: [0.5]}, repair: true, align: 8}}]",
        "steps: [{subnet: {weights: {a: 0.5, b: [1, 0.5], c: {output: 0.5}}}}]",
        "communication: {hierarchical: true, group_size: 2}",
        "data: {inputs: {a: b, c: [[1], [2]], d: false}, eval: {path: p, preprocess: {crop: }}}",
        "data: {classes: [cat, 7], preprocess: {exif: false}}",
        "data: {classes: numeric, eval: {path: p, labels: y, label_order: numeric}}",
        "data: {classes: names.txt}",
        "data: {eval: p}\nmetrics: [top5, {metric: map, box_format: yolo}]",
        "evaluate: {command: [a, b], higher_is_better: no}",
        "x-shared: &shared {batch_size: 2}\ndata: {tune: {path: p, <<: *shared}}",
    ],
)
def test_what_wring_reads_is_valid(validator, wring, write_recipe, text):
    text = "model: absent.onnx\n" + text
    # It opens the model only once it has accepted the recipe.
    assert "absent.onnx: cannot read" in wring("check", write_recipe(text), status=2).stderr
    assert validator.is_valid(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "ouput: out",
        "target: tflite",
        "seed: -1",
        "tf32: maybe",
        "steps: [quantise]",
        "steps: [{quantize: {}, train: {}}]",
        "steps: [{quantize: , calibrator: kl}]",
        "steps: [{quantize: {calibator: kl}}]",
        "steps: [{quantize: {calibrator: entropy}}]",
        "steps: [{quantize: {weight_bits: 9}}]",
        "steps: [{quantize: {weight_bits: 4.5}}]",
        "steps: [{quantize: {ops: [Conv2d]}}]",
        "steps: [{quantize: {smooth: always}}]",
        "steps: [{quantize: {equalize: exact}}]",
        "steps: [{prune: {align: wide}}]",
        "steps: [{quantize: {overrides: [{weight_bits: 4}]}}]",
        "steps: [{train: {epochs: many}}]",
        "steps: [{distill: {temperature: 2}}]",
        "steps: [{distill: {losses: [l3]}}]",
        "steps: [{search: {keep_size: 0.2, quantize: {bits: 4}}}]",
        "data: samples.npz",
        "data: {eval: [a, b]}",
        "data: {eval: {batch_size: 2}}",
        "data: {eval: {path: p, augment: [flip]}}",
        "data: {eval: {path: p, classes: [a]}}",
        "data: {eval: {path: p, labels: y, label_order: natural}}",
        "data: {preprocess: {channels: grey}}",
        "evaluate: top2",
    ],
)
def test_a_mistake_is_not(validator, wring, write_recipe, text):
    text = "model: absent.onnx\n" + text
    assert "recipe.yaml:2" in wring("check", write_recipe(text), status=2).stderr
    assert not validator.is_valid(yaml.safe_load(text))


def test_the_model_is_required(validator):
    assert not validator.is_valid({"steps": ["quantize"]})
