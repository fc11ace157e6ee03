"""A part that reads a second frozen encoder, a precision for each tower, and a prompt of several members."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

import pretune
from pretune.backbone.names import Precisions
from pretune.config.settings import Settings
from pretune.model.prompt import Prompt


def nearest_mean_on(key):
    class NearestMean(pretune.Part):
        name, fits = "nearest_mean", ("means",)

        def needs(self):
            return pretune.Needs(encoders=(key,), views=1)

        def fit(self, shots):
            [features] = shots.further[key]
            return {
                "means": torch.stack([features[shots.labels == at].mean(0) for at in range(len(shots.class_sizes))])
            }

        def scores(self, scored):
            return -torch.cdist(scored.further[key], self.fitted["means"])[:, scored.trained]

    return NearestMean


def test_a_head_on_a_second_encoder_trains_is_charged_for_it_and_predicts_alike_once_saved(
    clip_name, siglip_name, images, tmp_path
):
    given = {"data": images, "backbone": clip_name, "method": "frozen", "base_classes": "all", "augment": "none"}
    parts = [nearest_mean_on(siglip_name)]
    plain = pretune.run_training(overrides=given, out=tmp_path / "plain")
    run = pretune.run_training(overrides=given | {"nearest_mean": True}, out=tmp_path / "run", parts=parts)
    assert (run.test.base > 80, run.cost.flops > plain.cost.flops) == (True, True)

    prompt = pretune.load_prompt(run.prompt, parts=parts)
    assert prompt.evaluate(images).test.base == run.test.base
    file = next(images.rglob("*.png"))
    from_file, from_memory = (prompt.predict([each])[0].probabilities for each in (file, Image.open(file)))
    assert from_memory == pytest.approx(from_file, abs=1e-4)

    stored = Prompt.load(Path(run.prompt))
    other = {siglip_name: replace(stored.encoders[siglip_name], fingerprint="other")}
    (tmp_path / "prompt").write_bytes(replace(stored, encoders=other).to_bytes())
    with pytest.raises(pretune.InputError, match="are not those that this prompt was fitted with"):
        pretune.load_prompt(tmp_path / "prompt", parts=parts)


def test_images_may_be_encoded_in_a_precision_of_their_own_which_the_cache_and_the_result_name(
    clip_name, images, tmp_path, monkeypatch
):
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Settings, "precisions", Precisions("float32", "bfloat16"))
    run = pretune.run_training(overrides={"data": images, "backbone": clip_name, "method": "gda"}, out=tmp_path / "run")
    assert (run.provenance.precision, run.provenance.image_precision) == ("float32", "bfloat16")
    assert {path.name.split("-")[3].partition(".")[0] for path in (tmp_path / "cache").glob("features-*")} == {
        "bfloat16"
    }
    with pytest.warns(UserWarning, match="scored in bfloat16, and runs here in float32"):
        pretune.load_prompt(run.prompt)


def test_a_prompt_file_holds_several_members_and_is_not_run_as_if_it_had_one(make_trainer, tmp_path):
    prompts = [make_trainer(method=method).prompt() for method in ("coop", "cocoop")]
    (tmp_path / "prompt").write_bytes(replace(prompts[0], members=[each.member for each in prompts]).to_bytes())
    for member, prompt in zip(Prompt.load(tmp_path / "prompt").members, prompts, strict=True):
        assert (member.params, member.parts) == (prompt.params, prompt.parts)
        torch.testing.assert_close(member.tensors, prompt.tensors)
    with pytest.raises(pretune.InputError, match="averages 2"):
        pretune.load_prompt(tmp_path / "prompt")
