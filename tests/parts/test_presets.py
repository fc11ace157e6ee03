"""Every preset, and a mix of each part, trains as it did when `stored/presets.json` was written."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import pretune

PINS = Path(__file__).parents[1] / "stored/presets.json"
# The values that these had before they were corrected to their authors'.
EARLIER = {
    "prograd": {"context_length": 4},
    "gda": {"augment": "reference", "gda_unseen_strength": "same"},
    "tip_adapter": {"augment": "reference"},
    "2sfs": {"outer_norms": True},
    "mmrl": {"augment": "reference"},
}


def trained(given, backbone, data, out):
    """Return the run's JSON, its losses and its prompt, less what differs from one machine to the next."""
    overrides = {"data": data, "backbone": backbone, "views": 2, **given}
    result = asdict(pretune.run_training(overrides=overrides, out=out))
    tensors = load_file(result.pop("prompt"))
    del result["cost"]["milliseconds"]
    curve = json.loads((out / "record.json").read_text())["curve"]
    return {
        "json": result,
        "losses": [point["loss"] for point in curve],
        "shapes": {name: list(tensor.shape) for name, tensor in tensors.items()},
        # Weighted by place, so that the sum notices two values that change places.
        "sums": {
            name: sum(x * (1 + at % 7) for at, x in enumerate(each.ravel().tolist())) for name, each in tensors.items()
        },
    }


def without_later_fields(found, pinned):
    if not (isinstance(found, dict) and pinned):
        return found
    return {key: without_later_fields(value, pinned[key]) for key, value in found.items() if key in pinned}


@pytest.mark.parametrize("pin", json.loads(PINS.read_text()), ids=lambda pin: pin["name"])
def test_it_trains_as_it_did(request, pin, images, tmp_path):
    backbone = request.getfixturevalue(pin["backbone"]).identity.name
    found = trained(EARLIER.get(pin["name"], {}) | pin["given"], backbone, images, tmp_path)
    found["json"] = without_later_fields(found["json"], pin["json"])
    assert found["json"] == pin["json"]
    assert [*found["json"]["params"]] == [*pin["json"]["params"]]
    assert found["shapes"] == pin["shapes"]
    assert found["losses"] == [loss and pytest.approx(loss, rel=1e-3) for loss in pin["losses"]]
    assert found["sums"] == pytest.approx(pin["sums"], rel=1e-3, abs=5e-3)
