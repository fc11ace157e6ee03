"""What only a real GPU can show. Like `pretune selftest`, these need neither Ray, Optuna nor MLflow."""

import pytest
import torch

from pretune import selftest
from pretune.backbone.compute import best_compute

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


def test_every_method_trains_as_on_the_cpu():
    found = selftest.agreements(selftest.random_clip(small=True), best_compute())
    assert [each for each in found if each.fault] == []


def test_images_get_the_features_that_they_do_on_the_cpu():
    assert selftest.encoding_agreement(selftest.random_clip(small=False), best_compute()).fault is None
