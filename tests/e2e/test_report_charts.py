"""report.html draws what report.json lists, also of steps that a released checkpoint holds."""

import json
import re
import shutil
from pathlib import Path

import pytest
from page import Page, rows, text

STORED = Path(__file__).parent / "checkpoints/charts-of-format-1"


@pytest.mark.parametrize("is_reused", [False, True])
def test_trials_and_sensitivity_are_drawn(wring, tmp_path, is_reused):
    if is_reused:
        (tmp_path / "out/checkpoints").mkdir(parents=True)
        shutil.copy(STORED / "step-2.checkpoint", tmp_path / "out/checkpoints")
    wring("run", STORED / "recipe.yaml", "--output", "out", "--set", "default_gate=false")
    search, quantize = json.loads((tmp_path / "out/report.json").read_text())["steps"]
    assert search["reused"] == quantize["reused"] == is_reused
    sections = Page(tmp_path / "out").sections

    labels = " ".join(text(each) for each in sections["Accuracy against size"].iter("title"))
    drawn = re.findall(r"trial (\d+) \((.*?), (.*?)\)", labels)
    assert len(search["tables"]["trials"]) > 1
    listed = [
        number
        for measure in ("keep_macs", "keep_params")
        for row in search["tables"]["trials"] + search["tables"]["pareto_front"]
        for number in (row["trial"], row[measure], row["sqnr_db"])
    ]
    assert [float(number) for point in drawn for number in point] == pytest.approx(listed, 1e-4)

    assert [(row[0], row[3]) for row in rows(sections["Layers by error"])] == [
        (row["layer"], f"{row['output_sqnr_db']:.1f} dB")
        for row in quantize["tables"]["sensitivity"]
    ]
