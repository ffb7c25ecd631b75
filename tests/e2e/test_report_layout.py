"""report.html as Chromium lays it out, on a laptop and on a phone."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote, urlencode

import onnx
import pytest

CHROMIUM = shutil.which("chromium")
SCREENS = {"laptop": (1366, 650), "phone": (390, 750)}  # what a browser leaves for the page

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")


def lay_out(folder, width, height):
    query = urlencode({"page": (folder / "report.html").as_uri(), "width": width, "height": height})
    command = [CHROMIUM, "--headless", "--no-sandbox", "--hide-scrollbars", "--dump-dom"]
    command += ["--allow-file-access-from-files", "--disable-background-networking"]
    command += [f"--user-data-dir={folder.parent / 'browser'}"]
    page = Path(__file__).with_name("measure_page.html").as_uri()
    done = subprocess.run(
        [*command, f"{page}?{query}"], capture_output=True, text=True, timeout=120
    )
    return json.loads(unquote(re.search(r"<body>(%7B\S*)", done.stdout)[1].split("<")[0]))


@pytest.fixture
def report(wring, write_recipe, classifier):
    """report(keys, status) runs a model with long names, and an unused key that gets a warning."""
    model = onnx.load(classifier.folder / "model.onnx")
    for number, node in enumerate(model.graph.node):
        node.name = (
            f"/backbone/encoder.stages.{number}0.1234/blocks.567890/{node.op_type}_9876543210"
        )
    onnx.save(model, classifier.folder / "model.onnx")
    classifier.recipe["data"]["eval"]["preprocess"] = {"scale": 2}

    def run(keys, status):
        wring("run", write_recipe(classifier.recipe | keys), status=status)
        return classifier.folder / "out"

    return run


@pytest.mark.parametrize("screen", SCREENS)
def test_the_first_screen_answers_in_order(report, screen):
    width, height = SCREENS[screen]
    layout = lay_out(report({}, 0), width, height)
    verdict, figures, warnings, advice = layout["boxes"][:4]
    assert verdict["text"].startswith("Passed") and "Measured in ONNX Runtime" in verdict["text"]
    assert re.fullmatch(r"Accuracy.*→.*Size.*→.*Speed.*s →.*s.*", figures["text"], re.S)
    assert warnings["text"].startswith("Warning")
    assert advice["text"].startswith("What to try next")
    assert verdict["top"] < figures["top"] < warnings["top"] < advice["top"]
    assert advice["bottom"] <= height
    assert layout["width"] <= width and layout["overfull"] == 0


@pytest.mark.parametrize("screen", SCREENS)
def test_a_name_never_breaks_in_a_number(report, screen):
    width, height = SCREENS[screen]
    steps = [{"quantize": {"weight_bits": 2}}]
    gate = {"metric": "sqnr", "at_least": 60}
    layout = lay_out(report({"steps": steps, "evaluate": gate}, 3), width, height)
    assert layout["boxes"][0]["text"].startswith("Missed") and layout["width"] <= width
    in_names = [(start, end) for start, end in layout["breaks"] if "/backbone" in start + end]
    assert in_names
    assert [(start, end) for start, end in layout["breaks"] if not end[0].isalpha()] == []
