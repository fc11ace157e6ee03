"""Searches, prompts and exports know all the user's code that their parts run, and refuse any other."""

import base64
import importlib
import json
import pickle
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cloudpickle
import pandas
import pytest
from mlflow import pyfunc
from PIL import Image
from watching import Spy

import pretune
from pretune.backbone.compute import CPU
from pretune.errors import InputError
from pretune.export.driver import export
from pretune.model.prompt import Prompt
from pretune.parts.core.bytecode import differing, text_digest
from pretune.parts.core.plugins import Plugin
from pretune.parts.core.registry import Registry

HEAD = """import pretune


class Tilt(pretune.Part):
    name = "my_tilt"

    def logits(self, output):
        from my_tools import amounts

        return output.logits + amounts.tilt() * (output.trained == 0)
"""
PROJECT = {
    "head.py": HEAD,
    "lib/my_tools/__init__.py": "",
    "lib/my_tools/amounts.py": "from .constants import SIZE\n\ndef tilt():\n    return SIZE\n",
    "lib/my_tools/constants.py": "SIZE = 2\n",
    "lib/my_tools/unused.py": "",
}
IMAGE = Image.new("RGB", (4, 4))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def forget_modules():
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # which misses an edit of the same length within a second
    yield
    forget_modules()


@pytest.fixture
def project(tmp_path):
    sys.path.insert(0, str(tmp_path / "lib"))
    return write(tmp_path, PROJECT)


def mend(project):
    (project / "lib/my_tools/constants.py").write_text("SIZE = 3\n")


def tilt_of(registry):
    output = type("Output", (), {"logits": 0, "trained": 0})
    return registry.added[0]({}).logits(output)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import json, torch, yaml, pretune.errors, absent", []),
        ("def later():\n    import my_tools.amounts", ["__init__", "amounts", "constants"]),
        ("from my_tools.constants import SIZE", ["__init__", "constants"]),
        ("import importlib\nimportlib.import_module('my_tools.unused')", ["__init__", "unused"]),
        ("import_module(f'my_tools.{name}')", ["__init__", "amounts", "constants", "unused"]),
        ("if TYPE_CHECKING:\n    import my_tools\nif __name__ == '__main__':\n    import my_tools", []),
    ],
)
def test_a_plugin_has_the_users_modules_that_it_can_import_and_no_others(project, source, expected):
    plugin = Plugin.read(write(project, {"other.py": source}) / "other.py")
    assert [*plugin.module_digests] == [f"my_tools/{name}.py" for name in expected]


def test_an_editable_install_is_the_users_and_any_other_install_is_not(tmp_path, monkeypatch):
    class Editable:
        def find_spec(self, name, path, target=None):
            file = tmp_path / "checkout/src/__init__.py"
            return importlib.util.spec_from_file_location(name, file) if name == "my_editable" else None

    files = {
        "plugin.py": "import my_editable.net, my_installed, my_target, my_bare.inner.leaf",
        "checkout/src/__init__.py": "",
        "checkout/src/net.py": "",
        "site-packages/my_installed.py": "",
        "target/my_target.py": "",
        "target/my_target-1.dist-info/RECORD": "my_target.py,,\n",
        "my_bare/inner/leaf.py": "",
    }
    write(tmp_path, files)
    sys.path += [str(tmp_path / "site-packages"), str(tmp_path / "target")]
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Editable()])
    names = [module.name for module in Plugin.read(tmp_path / "plugin.py").modules]
    assert names == ["my_bare", "my_bare.inner", "my_bare.inner.leaf", "my_editable", "my_editable.net"]


def test_an_identity_depends_neither_on_the_place_nor_on_the_line_endings(project, tmp_path):
    here = Registry.of_files([project / "head.py"])
    moved = {name.removeprefix("lib/"): text.replace("\n", "\r\n") for name, text in PROJECT.items()}
    sys.path.remove(str(project / "lib"))
    there = Registry.of_files([write(tmp_path / "elsewhere", moved) / "head.py"])
    assert there.digests() == here.digests()
    assert there.code_of(there.parts_of({"method": "coop", "my_tilt": True})) == here.code_of(
        here.parts_of({"method": "coop", "my_tilt": True})
    )


@pytest.mark.parametrize(
    "importing",
    [
        "from my_tools import amounts",
        "import my_tools.amounts as amounts",
        "import importlib; amounts = importlib.import_module('my_tools.amounts')",
    ],
)
def test_a_plugin_runs_the_code_that_was_recorded_here_and_on_a_worker(project, importing):
    (project / "head.py").write_text(HEAD.replace("from my_tools import amounts", importing))
    assert importlib.import_module("my_tools.amounts").tilt() == 2
    before = Registry.of_files([project / "head.py"])
    mend(project)
    after = Registry.of_files([project / "head.py"])
    assert differing(before.digests(), after.digests()) == ["head.py/my_tools/constants.py"]
    shutil.rmtree(project / "lib")
    on_a_worker = pickle.loads(pickle.dumps(before))
    assert [*map(tilt_of, (before, after, on_a_worker))] == [2, 3, 2]
    assert on_a_worker.digests() == before.digests()


def test_a_copy_prefers_its_unchanged_originals_and_outlives_them(project):
    original, copy = Plugin.read(project / "head.py"), project / "copy/head.py"
    original.write(copy)
    assert Plugin.read(copy).modules == original.modules
    importlib.import_module("my_tools")
    shutil.rmtree(project / "lib")
    assert tilt_of(Registry.of_files([copy])) == 2


def test_a_plugin_may_extend_the_path_and_leave_the_registering_to_its_module(tmp_path):
    files = {
        "plugin.py": f"import sys\nsys.path.insert(0, {str(tmp_path / 'far')!r})\nimport my_encoders",
        "far/my_encoders.py": "import pretune\npretune.register_encoder('mine', print)",
    }
    for _ in range(2):
        registry = Registry.of_files([write(tmp_path, files) / "plugin.py"])
        assert ([*registry.digests()], registry.added[0].name) == (["plugin.py", "plugin.py/my_encoders.py"], "mine")


SCRIPT = """import argparse, dataclasses, functools, logging, pathlib, pretune, torch
from my_tools import amounts

TRIALS = 5
SCALE, WORDS, DIRECTION, ACTIVATION = 2, ["a"], torch.ones(2), torch.relu
CONFIG = {"gain": 1, "trials": 6}
ARGS = argparse.Namespace(shift=1, trials=7)
DEVICE, WEIGHTS, LOG = "cpu", pathlib.Path("/here/first.pt"), logging.getLogger("first")
CACHE, calls = {}, 0

@dataclasses.dataclass
class Options:
    power: int = 1
    def raised(self, x):
        return x ** self.power

OPTIONS = Options(4)

@functools.cache
def helper(x, *, by=10):
    "A remark."
    return SCALE * x / by

def unrelated():
    return 8

class Base(pretune.Part):
    @property
    def floor(self):
        return 0.25

class Mine(Base):
    name = "mine"
    seen = []

    @torch.no_grad()
    def loss(self, output, batch):
        global calls
        calls += 1
        self.seen.append(calls)
        CACHE[calls] = [LOG, DEVICE, WEIGHTS, [len(word) for word in WORDS]]
        return helper(CONFIG["gain"] + ARGS.shift) + OPTIONS.raised(amounts.tilt()) + ACTIVATION(DIRECTION.add(1)).sum()
"""


def passed(script, *, in_cells=False):
    """A notebook compiles each cell by itself."""
    names = {}
    for cell in script.split("\n\n", 1) if in_cells else [script]:
        exec(cell, names)
    return Registry(passed=[names["Mine"]])


def changes(before, after):
    keys = differing(before.digests(), after.digests())
    return [key.partition("/")[2] for key in keys if "/" in key]


@pytest.mark.parametrize(
    ("old", "new", "piece"),
    [
        ("= 2,", "= 3,", "SCALE"),
        ('["a"]', '["b"]', "WORDS"),
        ("ones(2)", "zeros(2)", "DIRECTION"),
        ("torch.relu", "torch.tanh", "ACTIVATION"),
        ('"gain": 1', '"gain": 2', "CONFIG['gain']"),
        ("shift=1", "shift=2", "ARGS.shift"),
        ("first.pt", "second.pt", "WEIGHTS"),
        ("Options(4)", "Options(5)", "OPTIONS"),
        ("x ** self", "x * self", "OPTIONS"),
        ("x / by", "x * by", "helper"),
        ("by=10", "by=20", "helper"),
        ("0.25", "0.5", "class"),
        ("TRIALS = 5", "\n\nTRIALS = 50", None),
        ('"trials": 6', '"trials": 60', None),
        ("trials=7", "trials=70", None),
        ("return 8", "return 80", None),
        ("A remark", "Another remark", None),
        ('"cpu"', '"cuda"', None),
        ("/here/", "/there/", None),
        ('"first"', '"second"', None),
    ],
)
def test_a_passed_class_is_known_by_all_that_it_uses_and_by_nothing_else(project, old, new, piece):
    assert SCRIPT.count(old) == 1
    assert changes(passed(SCRIPT), passed(SCRIPT.replace(old, new))) == ([piece] if piece else [])


def test_a_passed_class_is_the_same_in_a_notebook_and_after_it_has_run(project):
    before = passed(SCRIPT)
    before.added[0]({}).loss(None, None)
    assert changes(before, Registry(passed=before.passed)) == changes(before, passed(SCRIPT, in_cells=True)) == []


def test_a_passed_class_is_known_by_the_modules_that_run_and_a_worker_refuses_others(project):
    shutil.copy(project / "head.py", project / "lib/my_head.py")
    before = Registry(passed=[importlib.import_module("my_head").Tilt])
    sent = pickle.dumps(before)
    mend(project)
    assert (changes(before, Registry(passed=before.passed)), tilt_of(before)) == ([], 2)
    forget_modules()
    assert changes(before, Registry(passed=[importlib.import_module("my_head").Tilt])) == ["SIZE"]
    with pytest.raises(InputError, match="'my_tilt' finds another version of SIZE in its files"):
        pickle.loads(sent)


def test_a_worker_accepts_the_classes_that_it_is_sent_and_gives_prompts_the_drivers_code(project):
    """Only another process makes them anew, and not in every detail as they were."""
    exec("import abc\n" + HEAD.replace("(pretune.Part)", "(pretune.Part, abc.ABC)"), names := {})
    registry = Registry(passed=[names["Tilt"], pretune.register_encoder("mine", lambda width: None, {"by": 1.5})])
    code = "registry.code_of(registry.parts_of({'method': 'coop', 'my_tilt': True}))"
    worker = f"import pickle, sys; sys.path = {sys.path}; registry = pickle.load(sys.stdin.buffer); print({code})"
    done = subprocess.run([sys.executable, "-c", worker], input=cloudpickle.dumps(registry), capture_output=True)
    assert done.stdout.decode().strip() == str(eval(code)), done.stderr.decode()


@pytest.fixture
def small(clip_name, images):
    return {"backbone": clip_name, "data": images, "epochs": 2, "views": 1, "shots": 2, "method": "coop", "trials": 1}


@pytest.fixture
def search(small, project, tracking_uri, in_process):
    (project / "space.yaml").write_text("parameters: {my_tilt: true}")

    def search(parts=(), **given):
        overrides = small | ({} if parts else {"plugins": [project / "head.py"]}) | given
        places = {"out": project / "out", "tracking_uri": tracking_uri}
        return pretune.run_search(project / "space.yaml", overrides=overrides, parts=parts, **places)

    return search


def test_mended_code_is_refused_everywhere_and_an_export_goes_on_with_its_own(search, project, images, cli):
    result, image = search(), images / "images/0/0.png"
    [expected] = json.loads(cli("predict", "out", image, "--plugin", "head.py", "--json").stdout)
    assert "came from the plugin head.py" in cli("predict", "out", image, status=2).stderr

    mend(project)
    assert "2 redone, 0 new. The code of the plugin head.py has changed" in cli("check", "--out", "out").stderr
    exported = export(project / "out", Spy())  # from the folder's own copies
    data = ["--data", images]
    for command in (["predict", "out", image], ["evaluate", "out", *data], ["compare", "out", exported.prompt, *data]):
        refusal = " ".join(cli(*command, "--plugin", "head.py", status=2).stderr.split())
        assert "from the plugin head.py, is not what this prompt was trained with" in refusal
        assert "What has changed: my_tools/constants.py. Give the earlier version" in refusal
    with pytest.raises(InputError, match="What has changed: SIZE"):
        pretune.load_prompt(project / "out", parts=[runpy.run_path(project / "head.py")["Tilt"]])

    row = pandas.DataFrame({"image": [base64.b64encode(image.read_bytes()).decode()]})
    [served] = pyfunc.load_model(exported.model).predict(row)
    assert served["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
    again = pretune.run_training(exported.config, out=project / "again")
    assert (again.val, Prompt.load(Path(again.prompt)).member.code) == (
        result.best.val,
        Prompt.load(Path(exported.prompt)).member.code,
    )
    Path(exported.model, "data/plugins/000-head-modules/my_tools/constants.py").write_text("SIZE = 4")
    with pytest.raises(InputError, match=r"What has changed: my_tools/constants\.py"):
        pyfunc.load_model(exported.model)


@pytest.mark.parametrize("is_passed", [False, True])
def test_a_search_that_never_recorded_its_modules_resumes_with_a_warning_and_then_knows_them(
    search, project, is_passed
):
    def resume():
        forget_modules()
        return search(parts=[runpy.run_path(project / "head.py")["Tilt"]] if is_passed else [])

    first, file = resume(), project / "out/search.json"
    manifest = json.loads(file.read_text())
    manifest |= {"is_code_whole": False, "plugins": [], "code": dict([*manifest["code"].items()][:1])}
    manifest["code"] |= {} if is_passed else {"head.py": text_digest((project / "head.py").read_bytes())}
    file.write_text(json.dumps(manifest))
    for record in (project / "out").glob("*/*/record.json"):
        record.write_text(json.dumps(json.loads(record.read_text()) | {"basis": {}}))
    with pytest.warns(UserWarning, match=r"did not record the code that the (plugin head\.py|part 'my_tilt') uses"):
        assert resume() == first
    mend(project)
    assert resume().tally.redone == 2


def test_a_prompt_checks_only_the_code_that_shapes_its_predictions(make_trainer, project, tmp_path):
    loss = HEAD.replace("logits(self, output)", "loss(self, output, batch)").replace("return output.logits +", "_ =")
    write(project, {"loss.py": loss + "        return 0.0\n"})
    files = {name: tmp_path / f"{name}.safetensors" for name in ("head", "loss")}
    for name, file in files.items():
        trainer = make_trainer(registry=Registry.of_files([project / f"{name}.py"]), my_tilt=True)
        file.write_bytes(trainer.prompt().to_bytes())
    head, loss = map(Prompt.load, files.values())
    as_class = Registry(passed=[runpy.run_path(project / "head.py")["Tilt"]])
    assert [*head.reservations(CPU.precisions, as_class)] == []
    with pytest.raises(InputError, match="acted only in training, and would now act on each image"):
        loss.parts_from(as_class)

    on_another_python = head.with_member(
        code={"my_tilt": replace(head.member.code["my_tilt"], python="3.0", compiled={})}
    )
    assert [*on_another_python.reservations(CPU.precisions, Registry.of_files([project / "head.py"]))] == []
    for prompt in (on_another_python, head.with_member(code={})):
        [remark] = prompt.reservations(CPU.precisions, as_class)
        assert remark.endswith("nothing shows whether the code of 'my_tilt' has changed since training.")

    mend(project)
    assert loss.parts_from(Registry.of_files([project / "loss.py"])).names()["my_tilt"] == "my_tilt"
    assert pretune.load_prompt(files["loss"]).predict([IMAGE])[0].label in loss.names


def test_a_plugin_may_find_its_modules_from_its_own_place(tmp_path):
    head = "import pathlib, sys\nsys.path.append(str(pathlib.Path(__file__).parent / 'lib'))\n" + HEAD
    registry = Registry.of_files([write(tmp_path, PROJECT | {"head.py": head}) / "head.py"])
    assert "head.py/my_tools/constants.py" in registry.digests()
    registry.plugins[0].write(tmp_path / "copy/head.py")
    shutil.rmtree(tmp_path / "lib")
    assert [*map(tilt_of, (registry, Registry.of_files([tmp_path / "copy/head.py"])))] == [2, 2]


REVERSAL = """__name__ = "my_notebook"

class Reverse(torch.autograd.Function):
    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient

unrelated = Reverse.apply
"""
REGISTRY = """class Losses:
    def __init__(self):
        self.by_name = {}
    def register(self, function):
        self.by_name[function.__name__] = function
    def __call__(self, name):
        return self.by_name[name]()

unrelated = Losses()
unrelated.register(lambda: -2)
"""


@pytest.mark.parametrize("code", [REVERSAL, REGISTRY], ids=["reversal", "registry"])
def test_code_counts_behind_a_functions_apply_and_in_a_registry(project, code):
    script = SCRIPT.replace("calls += 1", "calls += unrelated(output)") + code
    assert changes(passed(script), passed(script + "CACHE[0] = (lambda: lambda: 1)()")) == []
    assert changes(passed(script), passed(script.replace("-2", "-3"))) == ["unrelated"]
