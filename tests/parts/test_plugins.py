"""Parts of one's own, from a file or from the program. `test_search.py` runs the documented one on Ray."""

import base64
import json
import re
import runpy
import sys
from pathlib import Path

import pandas
import pytest
import tiny
import torch
from mlflow import pyfunc
from PIL import Image
from torch import nn

import pretune
from pretune.config.request import load_definition
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.export.driver import export
from pretune.model.prompt import Prompt
from pretune.observer import Observer
from pretune.search import driver

HEAD = "import pretune, torch\nfrom torch import nn\n"


def part(*lines):
    return "\n    ".join(["class Mine(pretune.Part):", *lines])


def encoder(hook):
    return part("family, name = 'encoder', 'mine'", hook)


@pytest.fixture
def space(tmp_path):
    def write(source, parameters="{encoder: mine}"):
        (tmp_path / "mine.py").write_text(HEAD + source)
        (tmp_path / "space.yaml").write_text(f"parameters: {parameters}\nplugins: [mine.py]")
        return tmp_path / "space.yaml"

    return write


def test_defaults_set_the_types_and_a_plugin_belongs_to_its_search_alone(space):
    source = (
        "pretune.register_encoder('mine', print, {'n': 2, 'x': 0.5, 'on': True, 'act': ['relu', 'tanh'], 'layers': 3})"
    )
    definition = load_definition(space(source, "{encoder: [mine, mlp], n: [1, 3], x: 1e-3}"), {"on": "no"})
    mine, *_, mlp = definition.space.corners()
    assert mine.items() >= {"n": 1, "x": 0.001, "on": False, "act": "relu", "layers": 3}.items()
    assert ("dropout" in mine, "n" in mlp) == (False, False)
    with pytest.raises(InputError, match="act: 'gelu' is not known"):
        load_definition(space(source), {"act": "gelu"})
    with pytest.raises(InputError, match=r"(?s)n: unknown key.*'mine' is not known"):
        load_definition(None, {"encoder": "mine", "n": 1})
    assert next(definition.space.corners()) == mine


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1 / 0", r"space.yaml:2: plugins: mine.py, line 3: ZeroDivisionError"),
        ("def f(:", r"SyntaxError.*line 3"),
        ("", "has no part"),
        ("pretune.register_encoder('bilstm', print)", "'bilstm' is taken"),
        ("pretune.register_encoder('mine', print, {'lr': 1.0})", "'lr' is taken"),
        ("pretune.register_encoder('mine', print, {'seed': 1})", "'seed' is taken"),
        ("pretune.register_encoder('mine', print, {'size': None})", "size: a default must be"),
        ("pretune.register_encoder('mine', lambda width: nn.Linear(width, 5))", r"turned \[3, 32\] into \[3, 5\]"),
        ("pretune.register_encoder('mine', lambda: None)", "'mine' raised TypeError"),
        ("pretune.register_encoder('mine', print, {'shared': True})", "'shared' is taken"),
        (part("name = 'Mine'"), "'Mine' is not lower-case"),
        (part("name = 'context'"), "'context' is taken"),
        (part("name = 'mine'", "loss = pretune.Parameter(1.0)"), "'loss' is taken"),
        (part("name = 'mine'", "mine = pretune.Parameter(0.5)"), "must be off unless"),
        (part("family, name = 'optimizer', 'mine'"), "must be off unless"),
        (part("family, name = 'method', 'coop'"), "the name 'coop' is taken"),
        (part("family, name = 'method', 'mine'", "preset = {'epoch': 2}"), "epoch: this is no parameter"),
        (part("family, name = 'method', 'mine'", "preset = {'based_on': 'cop'}"), "based_on: 'cop' is not known"),
        (part("name = 'mine'", "x = pretune.Parameter(1, when={'y': 1})"), "Declare that parameter before it"),
        (encoder("def loss(self, output, batch): return output.logits"), r"loss of 'mine' has shape \[2, 3\]"),
        (encoder("def logits(self, output): return output.image"), r"must have \[2, 3\]"),
        (encoder("def fuse(self, context, batch): return context + 1"), "Give it the family 'fusion'"),
        (encoder("def loss(self, output, batch): return batch.features.sum()"), r"must return Needs\(features=True\)"),
        (encoder("def logits(self, output): return output.logits + torch.rand(1)"), "other results once saved"),
        (
            encoder("def needs(self): return pretune.Needs(templates='{}')\n    def logits(self, _): self.frozen_text"),
            "no attribute 'frozen_text'",
        ),
        ("pretune.register_encoder('mine', lambda width: nn.GRU(width, width))", "into a tuple. It must return"),
        ("pretune.register_encoder('mine', print, {'layers': 0})", "default of 'layers', which its family shares"),
        (encoder("def loss(self, output, batch): return batch.patches"), r"must return Needs\(patches=True\)"),
        (encoder("def build(self, towers, classes): return [nn.Linear(1, 1)]"), "must return a torch.nn.Module"),
        (encoder("def needs(self): return pretune.Needs(templates='a dog')"), "has no {} for the class name"),
    ],
)
def test_a_faulty_plugin_is_refused_with_the_cause(space, clip_name, images, source, message, tmp_path):
    with pytest.raises(InputError, match=message):
        pretune.run_search(space(source), overrides={"backbone": clip_name, "data": images}, out=tmp_path / "out")


def test_a_missing_plugin_is_named():
    with pytest.raises(InputError, match=r"plugins: .*nowhere\.py cannot be read"):
        load_definition("pre", {"plugins": "[nowhere.py]"})


def test_every_searched_value_is_tried_before_the_search(space, clip_name, images, tmp_path):
    source = "pretune.register_encoder('mine', lambda w, heads: nn.TransformerEncoderLayer(w, heads), {'heads': 2})"
    file = space(source, "{encoder: mine, heads: [2, 3]}")
    with pytest.raises(InputError, match="divisible"):
        pretune.run_search(file, overrides={"backbone": clip_name, "data": images}, out=tmp_path / "out")


def test_frozen_weights_are_neither_trained_nor_counted(space, clip_name, images, tmp_path):
    file = space("pretune.register_encoder('mine', lambda w: nn.Linear(w, w).requires_grad_(False))")
    overrides = {"backbone": clip_name, "data": images, "regularizer": "prograd", "epochs": 2, "views": 1}
    assert pretune.run_training(file, overrides=overrides, out=tmp_path / "out").trainable_parameters == 4 * 32


def test_the_documented_encoder_can_be_imported_as_well_as_listed(space, clip_name, images, tmp_path):
    page = (Path(__file__).parents[2] / "docs/plugins.md").read_text()
    file = space(re.findall(r"(?s)```python\n(.*?)```", page)[2], "{encoder: my_linear, bias: false}")
    runpy.run_path(tmp_path / "mine.py")
    overrides = {"backbone": clip_name, "data": images, "epochs": 2, "views": 1}
    assert pretune.run_training(file, overrides=overrides, out=tmp_path / "out").trainable_parameters == 36 * 32
    with pytest.raises(InputError, match="'my_linear' is not known"):
        load_definition(None, {"encoder": "my_linear"})


def test_the_documented_method_trains_its_weights_alone_and_its_prompt_keeps_them(space, clip_name, images, tmp_path):
    page = (Path(__file__).parents[2] / "docs/plugins.md").read_text()
    file = space(re.findall(r"(?s)```python\n(.*?)```", page)[1], "{method: my_scale}")
    run = pretune.run_training(
        file, overrides={"backbone": clip_name, "data": images, "views": 1}, out=tmp_path / "out"
    )
    prompt = pretune.load_prompt(run.prompt, parts=[runpy.run_path(tmp_path / "mine.py")["Scale"]])
    weight = Prompt.load(Path(run.prompt)).tensors["method.weight"]
    assert (run.epochs, run.trainable_parameters, bool(weight.any())) == (20, weight.numel(), True)
    assert prompt.evaluate(images).test == run.test


FUSION_AND_HEAD = """
class Gate(pretune.Part):
    family, name = "fusion", "my_gate"

    def build(self, towers, classes):
        return nn.Linear(towers.feature_width, towers.text_width)

    def fuse(self, context, batch):
        return context * self.weights(batch.features).sigmoid()[:, None]


class Lift(pretune.Part):
    family, name = "my_head", "lift"
    my_lift = pretune.Parameter(1.0)

    def build(self, towers, classes):
        return nn.Embedding(len(classes), 1)

    def logits(self, output):
        return output.logits + self.my_lift * self.weights.weight[output.trained, 0] * (output.trained >= 0)
"""


@pytest.fixture
def small(clip_name, images):
    return {"backbone": clip_name, "data": images, "epochs": 2, "views": 1, "method": "coop", "trials": 1}


def test_a_fusion_and_a_head_are_searched_saved_and_served(
    space, small, images, in_process, tracking_uri, cli, tmp_path
):
    file = space(FUSION_AND_HEAD, "{fusion: my_gate, my_head: [none, lift], my_lift: [1, 50]}")
    definition = load_definition(file, small | {"sampler": "grid"})
    result = driver.search(definition, tmp_path / "out", tracking_uri, Observer())
    assert [trial.trainable_parameters for trial in result.trials] == [128 + 25 * 32 + more for more in (0, 3, 3)]
    assert len(Search.open(tmp_path / "out").table) == 1 + 3, "its cells stay apart without the plugin"

    lifted, image = result.trials[2], images / "images/0/0.png"
    assert "--plugin" in cli("predict", lifted.prompt, image, status=2).stderr
    assert cli("explain", lifted.prompt).stdout
    scored = json.loads(cli("evaluate", lifted.prompt, "--data", images, "--plugin", "mine.py", "--json").stdout)
    assert scored["test"] == vars(lifted.test)
    own = runpy.run_path(tmp_path / "mine.py")
    prompt = pretune.load_prompt(lifted.prompt, parts=[own["Gate"], own["Lift"]])
    names = ["yak", *tiny.CLASSES[:3]]
    [forwards], [backwards] = (prompt.predict([Image.open(image)], each) for each in (names, names[::-1]))
    assert forwards.probabilities == pytest.approx(backwards.probabilities, abs=1e-4)

    [expected] = json.loads(cli("predict", "out", image, "--plugin", "mine.py", "--json").stdout)
    model = export(tmp_path / "out", Observer()).model
    (tmp_path / "mine.py").unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path])
        [served] = pyfunc.load_model(model).predict(
            pandas.DataFrame({"image": [base64.b64encode(image.read_bytes()).decode()]})
        )
    assert served["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
    assert Path(export(tmp_path / "out", Observer()).config).with_name("plugins").joinpath("mine.py").is_file()


def test_a_loss_gets_the_frozen_features_of_its_templates(small, tmp_path):
    class Anchor(pretune.Part):
        name = "my_anchor"

        def needs(self):
            return pretune.Needs(templates=["a sketch of {}."])

        def loss(self, output, batch):
            return 8 * (1 - torch.cosine_similarity(output.text, self.frozen_text).mean())

    def context(**given):
        run = pretune.run_training(overrides=small | given | {"lr": 0.1}, out=tmp_path, parts=[Anchor])
        return Prompt.load(Path(run.prompt)).tensors["context"]

    torch.testing.assert_close(context(my_anchor=True), context(regularizer="anchor", template="a sketch of {}."))
    assert not torch.allclose(context(my_anchor=True), context())


def test_a_part_is_tried_with_any_fusion_that_it_may_meet(space, small, tmp_path):
    loss = part("name = 'mine'", "def loss(self, output, batch): return output.text.trace()")
    assert pretune.run_training(space(loss, "{mine: true}"), overrides=small, out=tmp_path / "out").epochs == 2
    with pytest.raises(InputError, match="'mine' raised RuntimeError"):
        pretune.run_search(space(loss, "{mine: true, fusion: [none, add]}"), overrides=small, out=tmp_path / "no")
    fusion = part("family, name = 'fusion', 'mine'", "def fuse(self, context, batch): return context + 1")
    with pytest.raises(InputError, match=r"must have \[2, 4, 32\]"):
        pretune.run_search(space(fusion, "{fusion: mine}"), overrides=small, out=tmp_path / "no")


def test_parts_build_on_each_other_and_on_their_familys_parameters(space, tmp_path, monkeypatch):
    (tmp_path / "my_first.py").write_text(HEAD + part("name = 'first'", "x = pretune.Parameter(1)"))
    monkeypatch.syspath_prepend(tmp_path)
    source = """from my_first import Mine
class Own(pretune.Part): family, name, regularizer_weight = 'regularizer', 'own', pretune.Parameter(3)
class Heir(Own): name = 'heir'
pretune.register_encoder('mine', print, {'deep': True, 'context': 1, 'dropout': 0})"""
    given = {"plugins": [tmp_path / "my_first.py", tmp_path / "mine.py"], "first": True}
    [params] = load_definition(space(source, "{encoder: mine, regularizer: heir}"), given).space.corners()
    assert str([params[name] for name in ("x", "regularizer_weight", "deep", "dropout")]) == "[1, 3.0, True, 0.0]"


def test_heads_act_in_one_order_however_they_are_given_and_one_that_is_off_is_not_exported(in_process, small, tmp_path):
    class Scale(pretune.Part):
        name = "my_scale"

        def logits(self, output):
            return 3 * output.logits

    class WorkerLease(pretune.Part):
        name = "my_shift"

        def logits(self, output):
            return output.logits + (output.trained == 0)

    both, image = {"my_scale": True, "my_shift": True}, Image.new("RGB", (4, 4))
    run = pretune.run_training(overrides=small | both, out=tmp_path / "both", parts=[WorkerLease, Scale])
    one, other = (pretune.load_prompt(run.prompt, parts=each) for each in ([WorkerLease, Scale], [Scale, WorkerLease]))
    assert one.predict([image]) == other.predict([image])

    (tmp_path / "space.yaml").write_text("trials: 1")
    pretune.run_search(tmp_path / "space.yaml", overrides=small, out=tmp_path / "off", parts=[Scale])
    assert "my_scale" not in export(tmp_path / "off", Observer(), refit=True).params


def test_a_search_notices_a_change_in_a_passed_part_but_not_its_redefinition():
    def digests(source):
        exec(HEAD + source, names := {})
        return load_definition(None, {}, parts=[names["Mine"]]).identity()["plugins"]

    source = part("name = 'mine'", "x = pretune.Parameter(1)", "def loss(self, output, batch): return self.x + 2")
    assert digests(source) == digests(f"\n\n{source}  # a remark")
    assert all(digests(source) != digests(source.replace(*each)) for each in ["+-", "23", "14"])
    linear, twice = (pretune.register_encoder("mine", each) for each in (lambda w: nn.Linear(w, w), lambda w: 2 * w))
    assert load_definition(None, {}, parts=[linear]).identity() != load_definition(None, {}, parts=[twice]).identity()
    closed = [pretune.register_encoder("mine", (lambda n: lambda w: nn.Linear(w, n))(size)) for size in (1, 9)]
    assert (
        load_definition(None, {}, parts=closed[:1]).identity() != load_definition(None, {}, parts=closed[1:]).identity()
    )
    with pytest.raises(InputError, match=r"parts: .* is not a part"):
        load_definition(None, {}, parts=[nn.Linear])


@pytest.mark.parametrize(
    ("name", "message"), [("head.weight", "none of its parts: head.weight"), ("fusion.extra", "have: fusion.extra")]
)
def test_a_prompt_with_an_unknown_tensor_is_refused(make_trainer, name, message, tmp_path):
    prompt = make_trainer(fusion="add").prompt()
    (tmp_path / "prompt").write_bytes(prompt.with_member(tensors=prompt.tensors | {name: torch.ones(1)}).to_bytes())
    with pytest.raises(InputError, match=message):
        pretune.load_prompt(tmp_path / "prompt").predict([Image.new("RGB", (4, 4))])
