import json
import shutil
from pathlib import Path

import pytest
import tiny
from safetensors.torch import load_file, save_file

from pretune.backbone import from_open_clip
from pretune.backbone.loading import load_backbone
from pretune.errors import InputError


def copy_of(name, folder):
    return Path(shutil.copytree(name.removeprefix("local-dir:"), folder / "model"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ViT-B16:openai", "Did you mean 'ViT-B-16'"),
        ("ViT-B-16:opnai", "Did you mean 'openai'"),
        ("coca_ViT-B-32:laion2b_s13b_b90k", "not supported"),
        ("roberta-ViT-B-32:laion2b_s12b_b32k", "not supported: its text tower uses hf_model_name"),
    ],
)
def test_unknown_and_unsupported_models_are_refused_before_any_download(name, message):
    with pytest.raises(InputError, match=message):
        load_backbone(name)


def test_another_kind_of_transformers_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(InputError, match="not supported: its model_type is 'bert'"):
        load_backbone(f"local-dir:{tmp_path}")


def test_a_variant_that_the_loader_does_not_know_is_caught_by_its_output(tmp_path, monkeypatch):
    name = tiny.write_open_clip(tmp_path, text={"ls_init_value": 0.1})
    monkeypatch.setattr(from_open_clip, "_UNSUPPORTED", ())
    with pytest.raises(InputError, match="does not compute what CLIP's or SigLIP's would"):
        load_backbone(name)


@pytest.mark.parametrize(
    ("source", "file"),
    [
        ("clip_name", "open_clip_model.safetensors"),
        ("clip_name", "open_clip_config.json"),
        ("siglip_name", "model.safetensors"),
        ("siglip_name", "spiece.model"),
        ("siglip_name", "preprocessor_config.json"),
    ],
)
def test_a_checkpoint_with_a_file_missing_is_never_run_half_random(request, source, file, tmp_path):
    folder = copy_of(request.getfixturevalue(source), tmp_path)
    (folder / file).unlink()
    with pytest.raises(InputError, match="could not be loaded"):
        load_backbone(f"local-dir:{folder}")


def test_missing_weights_are_refused(siglip_name, tmp_path):
    file = copy_of(siglip_name, tmp_path) / "model.safetensors"
    save_file({name: weight.clone() for name, weight in load_file(file).items() if "text_model.head" not in name}, file)
    with pytest.raises(InputError, match="lacks 2 weights"):
        load_backbone(f"local-dir:{file.parent}")


def test_the_fingerprint_follows_the_weights_and_not_the_path(clip, clip_name, tmp_path):
    moved = load_backbone(f"local-dir:{copy_of(clip_name, tmp_path)}")
    other_weights = load_backbone(tiny.write_open_clip(tmp_path / "other", seed=1, quick_gelu=True))
    other_activation = load_backbone(tiny.write_open_clip(tmp_path / "gelu"))
    assert moved.identity.fingerprint == clip.identity.fingerprint
    assert len({each.identity.fingerprint for each in (clip, other_weights, other_activation)}) == 3
