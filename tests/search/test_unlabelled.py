"""Learning from images without labels: which may be used, the guard, and what results say."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from PIL import ImageOps
from torch.nn import functional

import pretune
from pretune.config.request import load_definition
from pretune.errors import InputError
from pretune.parts.core.arguments import Pool, Scored, Shots
from pretune.parts.core.part import Parts
from pretune.parts.self_training import SelfTraining, surest
from pretune.training.choosing import choose

pytestmark = pytest.mark.usefixtures("in_process", "rough_probe")


def taught(pool_of):
    """Return a part that has one poor shot of each of three clusters, and what it makes of 300 labelled images."""
    generator = torch.Generator().manual_seed(1)
    centres, text = functional.normalize(torch.randn(3, 200, generator=generator)), torch.ones(3, 200) / 200**0.5

    def images(labels):
        return Pool(
            functional.normalize(centres[labels] + 0.17 * torch.randn(len(labels), 200, generator=generator)), {}
        )

    labels, part = torch.arange(300) % 3, SelfTraining({"template": "{}", "unlabelled_weight": "auto"})
    plain, held_out = images(labels[:3]), images(labels)
    shots = replace(Shots.frozen(plain, labels[:3], text, 1.0), frozen_text={"{}": text}, plain=plain)
    part.fitted = part.fit(replace(shots, unlabelled=pool_of(images, labels)))
    prototypes = 20 * held_out.features @ plain.features.T
    return part, replace(Scored.frozen(held_out, text, 1.0), logits=prototypes, frozen_text={"{}": text}), labels


def test_validation_takes_a_pool_that_helps_and_not_one_that_harms():
    part, scored, labels = taught(lambda images, labels: images(labels))
    choose(Parts([part]), [scored], labels, range(3), unseen=False)
    assert part.unlabelled_weight > 0
    assert (part.scores(scored).argmax(dim=1) == labels).sum() > (scored.logits.argmax(dim=1) == labels).sum() + 15

    part, scored, labels = taught(lambda images, labels: images(0 * labels))
    scored = replace(scored, logits=0.1 * functional.one_hot(labels))
    choose(Parts([part]), [scored], labels, range(3), unseen=False)
    assert part.unlabelled_weight == 0
    torch.testing.assert_close(part.scores(scored), scored.logits)


def test_each_class_gets_its_surest_images_and_a_doubtful_or_shotless_class_gets_none():
    leads = torch.tensor([5.0, 9, 7, 8, 0.1, 0.2, 0.3, 6, 6.5, 4])
    guesses = torch.tensor([0, 0, 0, 0, 1, 1, 1, 2, 2, 3])
    rows, labels = surest(leads[:, None] * functional.one_hot(guesses), 0.5, torch.tensor([True, True, True, False]))
    assert (rows.tolist(), labels.tolist()) == ([1, 3, 8], [0, 0, 2])


def test_test_images_their_near_copies_and_labelled_images_never_join_the_pool(tmp_path, look):
    data, pool = tmp_path / "data", tmp_path / "data/unlabelled"
    for number in range(24):
        path = data / ("train", "val", "test")[number % 3] / ("cat", "dog")[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        tiny.scene(number).save(path)
    pool.mkdir()
    for number in range(30, 40):
        tiny.scene(number).save(pool / f"fresh{number}.png")
    shutil.copy(data / "test/cat/2.png", pool / "copy.png")
    ImageOps.mirror(tiny.scene(5)).resize((96, 72)).save(pool / "mirrored.jpg")
    (pool / "broken.png").touch()
    found = look(data, unlabelled=data, test_shots=1, near_copies=False, base_classes="all")
    assert sorted(each.example.name for each in found.selection.unlabelled) == [
        f"unlabelled/fresh{n}.png" for n in range(30, 40)
    ]
    assert "copies or near-copies of test images are left out: 2." in " ".join(found.notes)
    with pytest.raises(InputError, match="has a label already, or is a test image"):
        look(data, unlabelled=data / "test")


def test_a_burst_around_a_test_image_stays_out_even_if_it_is_most_of_the_pool(tmp_path, look):
    for number in range(8):
        path = tmp_path / "data" / ("test" if number < 4 else "train") / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        tiny.scene(number, (140, 108)).crop((0, 0, 128, 96)).save(path)
    (pool := tmp_path / "pool").mkdir()
    for number in range(1, 36):
        left, top = divmod(number, 6)
        tiny.scene(0, (140, 108)).crop((left, top, left + 128, top + 96)).save(pool / f"frame{number}.jpg")
    tiny.scene(99).save(pool / "other.png")
    found = look(tmp_path / "data", unlabelled=pool, base_classes="all").selection
    assert [each.example.name for each in found.unlabelled] == ["other.png"]


@pytest.fixture
def pool(tmp_path):
    return tiny.write_images(tmp_path / "pool", seed=1)


def test_a_training_says_that_it_departs_and_its_prompt_answers_each_image_alone(images, pool, clip_name, tmp_path):
    given = {"data": images, "backbone": clip_name, "unlabelled": pool, "epochs": 2, "protocol": "paper"}
    result = pretune.run_training(overrides=given | {"unlabelled_weight": 1}, out=tmp_path / "out")
    assert result.provenance.unlabelled_images == 120
    assert "unlabelled images" in result.provenance.departures
    files, prompt = sorted(pool.rglob("*.png"))[::10], pretune.load_prompt(result.prompt)
    together = [[*each.probabilities.values()] for each in prompt.predict(files)]
    alone = [[*prompt.predict([file])[0].probabilities.values()] for file in files]
    np.testing.assert_allclose(together, alone, atol=1e-4)


def test_a_search_follows_a_moved_pool_refuses_a_changed_one_and_exports_it(images, pool, clip_name, tmp_path, cli):
    given = ["--data", images, "--backbone", clip_name, "--set", "epochs=2", "--trials", 1, "--out", "out"]
    cli("search", "--space", "pre", *given, "--unlabelled", pool)
    pool.rename(tmp_path / "moved")
    assert "unlabelled: there is no folder" in cli("search", "--out", "out", status=2).stderr
    assert "The winner " in cli("search", "--out", "out", "--unlabelled", "moved").stdout
    cli("export", "out")
    assert load_definition(tmp_path / "out/export/config.yaml", {}, searching=False).settings.unlabelled == str(
        tmp_path / "moved"
    )
    tiny.write_picture(tmp_path / "moved/more.png")
    assert "more.png (unlabelled)" in cli("search", "--out", "out", status=2).stderr


def test_a_classifier_begins_a_round_when_it_gains_or_loses_them(folders, pool, clip_name, tmp_path):
    given = {"data": folders, "backbone": clip_name, "trials": 1}
    results = [pretune.run_search("classifier", overrides=given, out=tmp_path / "out")]
    results += [pretune.run_search(overrides={"unlabelled": each}, out=tmp_path / "out") for each in (pool, None)]
    assert [each.winner.provenance.unlabelled_images for each in results] == [0, 120, 0]
    assert [each.winner.params["self_training"] for each in results] == [False, True, False]


def test_a_classifier_that_uses_them_goes_to_onnx_and_says_so_when_it_is_scored_on_them(folders, pool, clip_name, cli):
    given = ["--data", folders, "--unlabelled", pool, "--backbone", clip_name, "--set", "unlabelled_weight=0.5"]
    assert (
        "The winner uses the unlabelled"
        in cli("search", "--space", "classifier", *given, "--trials", 1, "--out", "out").stdout
    )
    assert "fitted on all 120 of these images" in cli("evaluate", "out", "--data", pool, "--all-images").stderr
    check = json.loads(cli("export", "out", "--onnx", "--json").stdout)["onnx_check"]
    assert check["same_labels"] == check["images"] == 40


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"unlabelled": "nowhere"}, "there is no folder"),
        ({"unlabelled": ".", "method": "zeroshot"}, "nothing would learn from them"),
        ({"self_training": True}, "Set unlabelled, or remove it"),
        ({"unlabelled_weight": 1}, "it can never apply"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        load_definition(None, given, searching=False)
