"""Declaring an encoder in a file of one's own. `test_search.py` runs the documented one on Ray."""

import pytest

import pretune
from pretune.config.spec import load_spec
from pretune.errors import InputError

HEAD = "import pretune\nfrom torch import nn\n"


@pytest.fixture
def space(tmp_path):
    def write(source, parameters="{encoder: mine}"):
        (tmp_path / "mine.py").write_text(HEAD + source)
        (tmp_path / "space.yaml").write_text(f"parameters: {parameters}\nplugins: [mine.py]")
        return tmp_path / "space.yaml"

    yield write
    load_spec(None, {})


def test_defaults_set_the_types_and_a_plugin_is_forgotten_by_the_next_search(space):
    source = (
        "pretune.register_encoder('mine', print, {'n': 2, 'x': 0.5, 'on': True, 'act': ['relu', 'tanh'], 'layers': 3})"
    )
    spec = load_spec(space(source, "{encoder: [mine, mlp], n: [1, 3], x: 1e-3}"), {"on": "no"})
    mine, *_, mlp = spec.space.corners()
    assert mine.items() >= {"n": 1, "x": 0.001, "on": False, "act": "relu", "layers": 3}.items()
    assert ("dropout" in mine, "n" in mlp) == (False, False)
    with pytest.raises(InputError, match="act: 'gelu' is not known"):
        load_spec(space(source), {"act": "gelu"})
    with pytest.raises(InputError, match=r"(?s)n: unknown key.*'mine' is not known"):
        load_spec(None, {"encoder": "mine", "n": 1})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1 / 0", r"space.yaml:2: plugins: mine.py, line 3: ZeroDivisionError"),
        ("def f(:", r"SyntaxError.*line 3"),
        ("", "registers no encoder"),
        ("pretune.register_encoder('bilstm', print)", "'bilstm' is taken"),
        ("pretune.register_encoder('mine', print, {'lr': 1.0})", "'lr' is taken"),
        ("pretune.register_encoder('mine', print, {'seed': 1})", "'seed' is taken"),
        ("pretune.register_encoder('mine', print, {'size': None})", "the default of 'size' must be"),
        ("pretune.register_encoder('mine', lambda width: nn.Linear(width, 5))", r"turned \[3, 32\] into \[3, 5\]"),
        ("pretune.register_encoder('mine', lambda: None)", "'mine' raised TypeError"),
    ],
)
def test_a_faulty_plugin_is_refused_with_the_cause(space, clip_name, images, source, message, tmp_path):
    with pytest.raises(InputError, match=message):
        pretune.run_search(space(source), overrides={"backbone": clip_name, "data": images}, out=tmp_path / "out")


def test_a_missing_plugin_is_named():
    with pytest.raises(InputError, match=r"plugins: .*nowhere\.py cannot be read"):
        load_spec("encoders", {"plugins": "[nowhere.py]"})


def test_every_searched_value_is_tried_before_the_search(space, clip_name, images, tmp_path):
    source = "pretune.register_encoder('mine', lambda w, heads: nn.TransformerEncoderLayer(w, heads), {'heads': 2})"
    file = space(source, "{encoder: mine, heads: [2, 3]}")
    with pytest.raises(InputError, match="divisible"):
        pretune.run_search(file, overrides={"backbone": clip_name, "data": images}, out=tmp_path / "out")


def test_frozen_weights_are_neither_trained_nor_counted(space, clip_name, images, tmp_path):
    file = space("pretune.register_encoder('mine', lambda w: nn.Linear(w, w).requires_grad_(False))")
    overrides = {"backbone": clip_name, "data": images, "regularizer": "prograd", "epochs": 2, "views": 1}
    assert pretune.run_training(file, overrides=overrides, out=tmp_path / "out").trainable_parameters == 4 * 32
