"""A user's sentences about each class: the file, the formula, and their way into predictions and exports."""

import json
from pathlib import Path

import open_clip
import pytest
import tiny
import torch
import yaml
from PIL import Image
from torch.nn import functional

import pretune
from pretune.cluster.jobs import JobSubmission
from pretune.config.definition import Descriptions
from pretune.config.request import load_definition
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.export.driver import export
from pretune.observer import Observer

SENTENCES = {name: [f"A {name} at night.", f"Blurred: one {name}, café"] for name in tiny.CLASSES}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "about.yaml").write_text(yaml.safe_dump(SENTENCES, allow_unicode=True), encoding="utf-8")
    return tmp_path / "about.yaml"


@pytest.fixture
def train(clip_name, images, tmp_path):
    def train(**given):
        overrides = {"data": images, "backbone": clip_name, "views": 2} | given
        return pretune.run_training(overrides=overrides, out=tmp_path / "run")

    return train


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", b"Red_Fox: [A fox., 'It is: red']\nno: A word.\nowl:\n"),
        (
            "a.yml",
            "red fox:\r\n  - A   fox.\r\n  - >\r\n    It is:\r\n    red\r\n  -\r\nno: [A word.]".encode("utf-16"),
        ),
        ("a.JSON", '{\n\t"red fox": ["A fox.", "It is: red", ""],\n\t"no": "A word.", "owl": []}'.encode("utf-8-sig")),
    ],
)
def test_files_as_people_save_them_say_the_same(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert Descriptions.read(tmp_path / name).sentences == {"red fox": ["A fox.", "It is: red"], "no": ["A word."]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", b"cat:\n  - It is: small", "a.yaml:1: cat: each entry must be a sentence. Quote"),
        ("a.yaml", b"cat: [a]\nCat: [b]", "a.yaml:2: Cat: this class is listed twice"),
        ("a.yaml", b"- a cat", "must be a map from each class's name"),
        ("a.json", b'{"cat": ["a"], "cat": ["b"]}', "cat: this class is listed twice"),
        ("a.json", b'{"cat": ["a",]}', "not valid JSON.*line 1"),
        ("a.json", '{"cat": ["café"]}'.encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_definition(None, {"method": "zeroshot", "descriptions": tmp_path / name})


def test_they_need_a_reader_their_classes_and_room(train, file, tmp_path):
    with pytest.raises(InputError, match="nothing would read them"):
        train(method="coop", descriptions=file)
    with pytest.raises(InputError, match="nothing to weigh"):
        train(method="zeroshot", description_weight=0.3)
    for content, message in (
        ("yak: [a]", "describes yak, and the classes are cat"),
        (f"cat: {'so ' * 80}", "80 tokens"),
    ):
        file.write_text(content)
        with pytest.raises(InputError, match=message):
            train(method="zeroshot", descriptions=file)


def test_a_class_that_has_none_is_named(look, images, file):
    file.write_text(yaml.safe_dump({"cta" if name == "cat" else name: each for name, each in SENTENCES.items()}))
    warnings = look(images, method="zeroshot", descriptions=file).warnings
    assert "The file of descriptions has none for cat. The file has cta, which no class is called." in warnings


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_predictions_follow_the_formula_for_stored_new_and_undescribed_names(train, file, clip_name, images, tmp_path):
    run = train(method="zeroshot", descriptions=file, description_weight=0.8, class_names={"cat": "kitten"})
    file.unlink()
    (tmp_path / "more.json").write_text(json.dumps({"Yak": ["A shaggy ox."]}))
    prompt = pretune.load_prompt(run.prompt, descriptions=tmp_path / "more.json")
    image, names = Image.open(images / "images/0/0.png"), ["kitten", "yak", "emu"]
    [prediction] = prompt.predict([image], names)

    model, _, preprocess = open_clip.create_model_and_transforms(clip_name)

    def feature(sentences):
        each = model.encode_text(open_clip.get_tokenizer(clip_name)(sentences), normalize=True)
        return functional.normalize(each.mean(dim=0), dim=0)

    plain = [feature([f"a photo of a {name}."]) for name in names]
    mixed = [
        0.2 * plain[0] + 0.8 * feature(SENTENCES["cat"]),
        0.2 * plain[1] + 0.8 * feature(["A shaggy ox."]),
        plain[2],
    ]
    cosines = model.encode_image(preprocess(image)[None], normalize=True) @ functional.normalize(torch.stack(mixed)).T
    expected = (model.logit_scale.exp() * cosines).softmax(dim=1)[0].tolist()
    assert [*prediction.probabilities.values()] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "given", [{"method": "kgcoop"}, {"method": "tcp", "tcp_layer": 2, "regularizer": "none"}], ids=str
)
def test_they_reach_the_anchor_and_tcps_input(make_trainer, given):
    losses = [make_trainer(description_weight=weight, **given).advance(validate=False).loss for weight in (0.0, 0.5)]
    assert abs(losses[0] - losses[1]) > 1e-4


def test_predict_takes_them_only_where_they_would_act(cli, train, file, images):
    def predict(run, *more, status=0):
        return cli("predict", run.prompt, images / "images/0/0.png", "--json", *more, status=status)

    refused = predict(train(method="kgcoop", epochs=2), "--descriptions", file, status=2)
    assert "--set blend=true" in " ".join(refused.stderr.split())
    run = train(method="coop", epochs=2, blend=True)
    assert predict(run).stdout != predict(run, "--descriptions", file).stdout


def test_a_job_carries_them(file, tmp_path):
    definition = load_definition("anchor", {"descriptions": file})
    JobSubmission.of(definition, None, None, []).runtime_env(tmp_path / "job")
    file.unlink()
    assert load_definition(tmp_path / "job/anchor.yaml", {}).identity() == definition.identity()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_search_is_bound_to_their_content_and_its_export_repeats_the_winner(
    in_process, file, clip_name, images, tmp_path, tracking_uri
):
    overrides = {"data": images, "backbone": clip_name, "descriptions": file, "views": 2, "epochs": 2, "trials": 1}
    overrides |= {"regularizer": "anchor", "head": "clap", "blend": True, "confirm": {"top": 1, "seeds": 2}}
    out = tmp_path / "out"
    result = pretune.run_search("anchor", overrides=overrides, out=out, tracking_uri=tracking_uri)
    assert [run.params["description_weight"] for run in result.baselines] == [0, 0.5]

    exported = export(out, Observer())
    file.write_text("cat: [Another sentence.]")
    repeated = pretune.run_training(exported.config, out=tmp_path / "repeated")
    assert (exported.repeats, repeated.test) == (True, Search.open(out).winner.result.test)
    with pytest.raises(InputError, match="descriptions: was"):
        pretune.run_search("anchor", overrides=overrides, out=out, tracking_uri=tracking_uri)
    assert "Another sentence" not in Path(export(out, Observer()).config).with_name("descriptions.json").read_text()
