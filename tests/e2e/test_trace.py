"""WRING_TRACE, from which bench/scaling.py projects."""

import os


def test_the_trace_has_each_pass_and_collective(tmp_path, wring, write_recipe, classifier):
    variables = os.environ | {"WRING_TRACE": "trace.tsv"}
    wring("run", write_recipe(classifier.recipe | {"threads": 1}), env=variables)
    spans = [line.split("\t") for line in (tmp_path / "trace.tsv").read_text().splitlines()]
    assert {kind for kind, *_ in spans} >= {"batches", "tasks", "all-reduce", "all-gather"}
    ((_, seconds, batches, parts, _),) = (span for span in spans if span[4] == "calibrating")
    each = [float(part) for part in parts.split(",")]
    assert len(each) == int(batches) == 5 and min(each) > 0
    assert sum(each) <= float(seconds) <= classifier.report()["timings"]["steps"]


def test_a_trace_that_cannot_be_written_ends_the_job(wring, write_recipe, classifier):
    variables = os.environ | {"WRING_TRACE": "missing/trace.tsv"}
    done = wring("run", write_recipe(classifier.recipe), env=variables, ranks=2, status=2)
    assert "WRING_TRACE: cannot write missing/trace.tsv" in done.stderr
