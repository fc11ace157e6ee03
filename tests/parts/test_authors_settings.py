"""What presets take from their authors: values for each benchmark, crops and views, and the parameters those need."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize

import pretune
from pretune.config.request import load_definition
from pretune.model.prompt import Prompt
from pretune.parts.core.registry import BUILT_IN
from pretune.parts.presets import PRESETS

pytestmark = pytest.mark.usefixtures("in_process", "without_onednn")

OWN = "the data's own {}."


@pytest.mark.parametrize(
    ("given", "benchmark", "expected"),
    [
        ({"method": "gda"}, "eurosat", {"head_strength": 0.1, "gda_unseen_strength": 0.1}),
        ({"method": "gda"}, "dtd", {"head_strength": "auto", "gda_unseen_strength": 0.1}),
        ({"method": "gda", "head": "linear"}, "eurosat", {"head_strength": "auto"}),
        ({"method": "tcp"}, "eurosat", {"name_words": "{}.", "template": OWN, "keep_short_batch": True}),
        ({"method": "tcp"}, "dtd", {"name_words": "{} texture.", "template": "a photo of a {}, a type of texture."}),
        ({"method": "prograd"}, "eurosat", {"init": "a centered satellite photo of", "context_length": 16}),
        ({"method": "prograd"}, "oxford_pets", {"template": "a type of pet, a photo of a {}."}),
        ({"method": "prograd"}, None, {"init": "a photo of a", "template": OWN}),
        ({"method": "lora"}, "eurosat", {"template": "a photo of a {}."}),
        ({"method": "2sfs"}, "dtd", {"template": "a photo of a {}.", "outer_norms": False}),
        ({"method": "mmrl"}, "eurosat", {"regularizer_weight": 0.01, "mmrl_width": 2048}),
        ({"method": "mmrl", "regularizer_weight": 3.0}, "eurosat", {"regularizer_weight": 3.0}),
        ({"method": "mmrl", "regularizer": "anchor"}, "eurosat", {"regularizer_weight": 8.0}),
        ({"method": "mmrlpp"}, "caltech101", {"regularizer_weight": 3.0, "mmrl_renewal": 0.6}),
    ],
)
def test_a_preset_has_its_authors_values_on_each_benchmark(clip, given, benchmark, expected):
    params = BUILT_IN.fill(BUILT_IN.configure(given), clip.text.tokenizer, OWN, benchmark)
    assert {name: params[name] for name in expected} == expected


@pytest.fixture
def eurosat(images, tmp_path):
    folder = tmp_path / "eurosat"
    shutil.copytree(images / "images", folder / "2750")
    shutil.copy(images / "split.json", folder / "split_zhou_EuroSAT.json")
    return folder


def test_each_data_set_of_one_search_gets_its_own(deep_clip, images, eurosat, tmp_path, tracking_uri):
    given = {"data": [eurosat, images], "backbone": deep_clip.identity.name, "trials": 1, "views": 1}
    (tmp_path / "mine.yaml").write_text("parameters: {method: mmrl, tuning_from: 2, epochs: 2}")
    [trial] = pretune.run_search(
        tmp_path / "mine.yaml", overrides=given, out=tmp_path / "out", tracking_uri=tracking_uri
    ).trials
    prompts = [Prompt.load(Path(each.prompt)) for each in trial.datasets.values()]
    assert [each.tensors["tuning.shared"].shape[1] for each in prompts] == [2048, 512]


@pytest.mark.parametrize(
    ("given", "augment", "views"),
    [
        ({}, "mild", 10),
        ({"views": 3}, "mild", 3),
        ({"augment": "light"}, None, 10),
        ({"data": "digits", "shots": 2, "val_shots": 1, "test_shots": 1}, None, 1),
    ],
)
def test_a_presets_crops_and_views_give_way_to_the_users(clip_name, images, tmp_path, given, augment, views):
    run = pretune.run_training(overrides={"method": "gda", "data": images, "backbone": clip_name} | given, out=tmp_path)
    assert (run.params.get("augment"), run.views) == (augment, views)


def test_rows_have_their_own_crops_and_those_are_no_departure(clip_name, images, tmp_path, tracking_uri):
    (tmp_path / "mine.yaml").write_text("protocol: paper\nrows: {GDA: {method: gda}, CoOp: {method: coop, epochs: 2}}")
    given = {"data": images, "backbone": clip_name, "select_on": "none"}
    result = pretune.run_search(
        tmp_path / "mine.yaml", overrides=given, out=tmp_path / "out", tracking_uri=tracking_uri
    )
    assert [(run.params.get("augment"), run.views, run.provenance.departures) for run in result.trials] == [
        ("mild", 10, []),
        (None, 2, []),
    ]


def test_eight_views_are_not_those_of_a_preset_that_has_ten(clip_name, images, tmp_path, tracking_uri):
    given = {"data": images, "backbone": clip_name, "method": "gda", "trials": 1}
    pretune.run_search("pre", overrides=given, out=tmp_path, tracking_uri=tracking_uri)
    with pytest.raises(pretune.InputError, match="views: was null, is now 8"):
        pretune.run_search("pre", overrides=given | {"views": 8}, out=tmp_path, tracking_uri=tracking_uri)


def test_a_search_goes_on_under_a_corrected_preset_as_after_an_edit(
    clip_name, images, tmp_path, tracking_uri, monkeypatch
):
    def search():
        given = {"data": images, "backbone": clip_name, "epochs": 2, "views": 1, "trials": 1}
        return pretune.run_search("pre", overrides=given, out=tmp_path, tracking_uri=tracking_uri)

    first = search()
    monkeypatch.setitem(PRESETS, "pre", PRESETS["pre"] | {"batch_size": 4})
    second = search()
    assert second.trials == first.trials
    assert [run.params["batch_size"] for run in second.baselines if "epochs" in run.params] == [4]
    assert len(json.loads((tmp_path / "search.json").read_text())["spaces"]) == 2


@pytest.mark.parametrize(("method", "sizes"), [("tcp", [32, 32, 16]), ("kgcoop", [32, 32])])
def test_tcp_keeps_the_short_batch(method, sizes):
    params = BUILT_IN.configure({"method": method, "batch_size": 32, "template": OWN})
    [schedule] = (part for part in BUILT_IN.parts_of(params) if part.name == "schedule")
    batches = [batch for _, rows in schedule.schedule(torch.arange(80) % 5, 80).passes(1) for batch in rows]
    assert [*map(len, batches)] == sizes
    assert len(torch.cat(batches).unique()) == sum(sizes)


def test_prograd_starts_from_zeros_and_then_its_words(make_trainer, clip):
    context, words = (
        make_trainer(method="prograd").model().context,
        clip.text.embed(clip.text.tokenizer.encode("a photo of a")),
    )
    torch.testing.assert_close(context, torch.cat([torch.zeros(12, clip.text.width), words]))
    assert words.any()


def test_anchoropts_first_stage_learns_its_teachers_features_from_no_image(make_trainer):
    trainers = [make_trainer(method="anchoropt") for _ in range(2)]
    images, labels = trainers[0].task.train.views[0], torch.tensor(trainers[0].task.train.labels)
    [teacher] = (part.frozen_text for part in trainers[0].parts if part.name == "mimic")
    expected = 1000 * (trainers[0].evaluator.scorer(with_new=False).shared_text - teacher).square().mean()
    losses = [each.step(images, own) for each, own in zip(trainers, (labels, labels.flip(0)), strict=True)]
    torch.testing.assert_close(losses, [expected, expected])
    torch.testing.assert_close(*(each.model().context for each in trainers))
    assert trainers[0].model().context.shape[0] == 1


def test_descriptions_are_all_of_anchoropts_teacher(tmp_path):
    (tmp_path / "about.yaml").write_text("cat: [A small furry pet.]")
    assert (
        load_definition(None, {"method": "anchoropt", "descriptions": tmp_path / "about.yaml"}).space.fixed[
            "description_weight"
        ]
        == 1
    )


def test_centring_takes_the_mean_shots_logit_from_unseen_names_and_leaves_the_others(make_trainer):
    plain, centred = (make_trainer(method="coop", unseen_centring=share) for share in (0.0, 0.5))
    before, after = (each.evaluator.test_logits() for each in (plain, centred))
    shots, text = torch.tensor(centred.task.train.views[0].features), plain.evaluator.scorer().shared_text
    expected = before[:, 3:] - 0.5 * plain.tower.logit_scale * normalize(text[3:]) @ shots.mean(dim=0)
    torch.testing.assert_close(after[:, 3:].softmax(dim=1), expected.softmax(dim=1))
    torch.testing.assert_close(after.softmax(dim=1)[:, :3], before.softmax(dim=1)[:, :3])
    assert not torch.allclose(before, after, atol=0.01)
