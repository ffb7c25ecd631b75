"""Pruning by masks, which are later cut or restored."""

import numpy as np
import pytest
from pruning import IMAGES, LABELLED, MASK
from quantized import normal

DISTILL = {"distill": {"iterations": 3, "learning_rate": 0.01}}


def unmask(how):
    return {"prune": {"name": "unmask", "masks": how}}


def test_masks_hold_through_training_and_are_cut(prune, resnet):
    model, inputs = resnet
    masked = prune(model, MASK, inputs)
    trained = prune(model, MASK, inputs, [DISTILL])
    cut = prune(model, MASK, inputs, [DISTILL, unmask("cut")])
    zeros = masked.weights["w1"] == 0
    assert zeros.mean() == 0.75
    np.testing.assert_array_equal(trained.weights["w1"] == 0, zeros)
    assert not np.array_equal(trained.weights["w1"], masked.weights["w1"])
    assert cut.weights["w1"].shape == (8, 8, 3, 3)
    assert cut.sqnr(trained.path, inputs) > 100


def test_masks_are_restored(prune, resnet):
    model, inputs = resnet
    assert prune(model, MASK, inputs, [unmask("restore")]).sqnr(model, inputs) > 200


def test_masks_are_cut_after_quantization(prune, resnet):
    model, inputs = resnet
    masked = prune(model, MASK, inputs, [{"quantize": {}}])
    cut = prune(model, MASK, inputs, [{"quantize": {}}, unmask("cut")])
    assert cut.share("macs") < 0.5
    assert cut.sqnr(masked.path, inputs) > 40


def test_single_zeros_cannot_be_cut(prune, mlp):
    later = [{"sparsify": {}}, unmask("cut")]
    assert "nothing to cut" in prune(mlp, {"ratio": 0}, then=later, status=2)


def test_masks_that_were_cut_do_not_hinder_repair(prune, mlp):
    again = {"prune": {"name": "again", "ratio": 0.5}}
    result = prune(mlp, MASK, {"x": normal(40, 6)}, [unmask("cut"), again])
    assert result.report["steps"][2]["tables"]["repair"][0]["refitted"] == 3


def test_a_quantized_model_is_cut_and_not_repaired(prune, cnn):
    later = [{"quantize": {}}, {"prune": {"name": "later"}}]
    result = prune(cnn, {"ratio": 0}, IMAGES, later)
    assert result.share("macs") == pytest.approx(0.5, rel=0.02)
    assert "quantized" in result.report["steps"][2]["tables"]["repair"][0]["skipped_because"]


def test_masking_with_repair_equals_cutting(prune, cnn):
    cut = prune(cnn, {}, LABELLED)
    assert prune(cnn, {"mode": "mask", "repair": True}, LABELLED).sqnr(cut.path, IMAGES) > 100


def test_a_second_pruning_takes_masked_channels_first(prune, mlp):
    second = {"prune": {"name": "second", "ratio": 0.5, "criterion": "fpgm"}}
    result = prune(mlp, MASK | {"ratio": 0.25}, then=[second])
    assert np.abs(result.weights["w1"]).sum(1).min() > 0
