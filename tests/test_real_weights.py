"""SigLIP's real weights on real satellite images, against figures from transformers' own code."""

import pytest

import pretune

ONE_IMAGE = 100 / 200


@pytest.mark.weights
@pytest.mark.parametrize(
    ("template", "base", "new"),
    [({"template": "a photo of a {}."}, 59.0, 54.0), ({}, 55.5, 67.5)],
    ids=["plain", "own"],
)
def test_zero_shot_on_eurosat(real_data, tmp_path, template, base, new):
    settings = {"data": real_data / "eurosat", "backbone": "hf-hub:google/siglip-base-patch16-224", "val_shots": 1}
    result = pretune.run_training(overrides={"method": "zeroshot", **settings, **template}, out=tmp_path)
    assert (result.test.base, result.test.new) == pytest.approx((base, new), abs=ONE_IMAGE)
