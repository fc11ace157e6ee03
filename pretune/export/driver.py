"""A whole export. Whatever can be refused is refused before the slow steps."""

import random
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

from PIL import Image

from pretune.backbone.compute import CPU, best_compute, compute_on
from pretune.backbone.loading import Backbone
from pretune.backbone.names import LOCAL
from pretune.config.keys import as_setting
from pretune.config.request import load_definition
from pretune.data.decoding import decode
from pretune.data.files import is_video
from pretune.data.sources import load_dataset
from pretune.decision.search import Search
from pretune.errors import InputError, UnusableImageError, naming_a_full_disk
from pretune.export.backbone import MERGED_FOLDER, bundle_backbone, bundle_encoders, can_merge, write_merged
from pretune.export.configuration import (
    CONFIG_FILE,
    Chosen,
    Pick,
    carry_descriptions,
    carry_plugins,
    choose,
    document_of,
    doubts,
    runs_added_parts,
    why_inexact,
    write_config,
)
from pretune.export.model import MODEL_FOLDER, write_model
from pretune.export.onnx_model import ONNX_FOLDER, OnnxCheck, OnnxModel, check_exportable
from pretune.inference.classifier import candidate_names, matching_backbone, matching_encoder
from pretune.inference.locating import load_saved
from pretune.inference.predictions import false_alarm_rate
from pretune.model.prompt import Prompt
from pretune.observer import Observer
from pretune.ownership import Receipt
from pretune.parts.core.parameter import Params
from pretune.parts.core.plugins import Plugin
from pretune.parts.core.registry import BUILT_IN, Registry
from pretune.paths import user_path
from pretune.results import PROMPT_FILE, Balanced, Result, Score
from pretune.search.driver import averaged, train
from pretune.search.selecting import drawn_again
from pretune.search.views import RunResult
from pretune.store.folder import SearchFolder, check_outside_runs
from pretune.store.run import label

_CHECKED_IMAGES = 64


@dataclass(frozen=True)
class Export:
    """What an export wrote, and the exported prompt's scores. After `--refit`, those are the refit's."""

    prompt: str
    """The path of the prompt file."""
    config: str
    """The path of the file for `pretune train --config`. An ensemble's other members have `config-2.yaml` and so on."""
    model: str
    """The folder of the MLflow model."""
    winner: str
    """What the search calls the run that won, or that `--row` named."""
    dataset: str
    """The name of the data set that the prompt is for."""
    params: Params
    """The value of every parameter that applies. Of an ensemble, they are its first member's."""
    val: Score
    """The validation scores. If the winner was chosen on folds, they are those of the folds."""
    test: Score
    """The test scores."""
    balanced: Balanced | None
    """With `base_classes: all`, the balanced accuracies. Otherwise it is `null`."""
    refitted: bool
    """Whether the winner was trained again on all the classes."""
    bundled: bool
    """Whether the MLflow model holds its backbone."""
    repeats: bool
    """Whether training `config` gives exactly the exported prompt, and not only up to rounding, as on a GPU."""
    notes: list[str]
    """Sentences on anything to be aware of, such as an unfinished search."""
    merged: str | None
    """The folder of the backbone with the tuned weights in it, if the prompt has any."""
    onnx: str | None
    """The folder of the ONNX model, if one was asked for."""
    onnx_check: OnnxCheck | None
    """That model's precision and size, and how well it agrees with the prompt."""
    members: int
    """How many members the prompt has. It is 1 unless the prompt is an ensemble."""


def export(
    folder: Path,
    observer: Observer,
    *,
    out: Path | None = None,
    refit: bool = False,
    bundle: bool = False,
    onnx: bool = False,
    onnx_precision: str | None = None,
    false_alarms: float | None = None,
    data: str | None = None,
    backbone: str | None = None,
    device: str | None = None,
    pick: Pick | None = None,
) -> Export:
    notes: list[str] = []

    def note(text: str) -> None:
        notes.append(text)
        observer.note(text)

    search = Search.open(user_path(folder)).with_a_winner(note)
    pick = pick or Pick()
    choice = choose(search, data, pick)
    run, stored = choice.run, load_saved(choice.prompt)
    out = user_path(out or search.folder.path / pick.folder_for(choice))

    def lacking(text: str, *, to_serve: bool = False) -> None:
        if refit or to_serve:
            raise InputError(text)
        note(f"{text} Only training {CONFIG_FILE} needs it.")

    if device:
        compute_on(device, observer.note)  # only a refit computes, but a wrong name should not pass
    rate = false_alarm_rate(false_alarms, stored)
    if false_alarms is not None and not onnx:
        raise InputError("--false-alarms is folded into the ONNX model, so it needs --onnx. Add that, or leave it out.")
    if onnx_precision and not onnx:
        raise InputError("--onnx-precision needs --onnx. Add that, or leave it out.")
    for doubt in () if pick.row else doubts(search):
        note(doubt)
    if refit and not stored.classes["new"]:
        note("--refit has nothing to do: the winner was trained on all the classes.")
        refit = False
    members = choice.members(search)
    may_use_gpu = device != "cpu" and search.settings.may_use_gpu
    refitted_on = best_compute(gpu=may_use_gpu).device if refit else None
    inexact = {file: why_inexact(search, each.run, refitted_on) for file, each in members.items()}

    entries = [PROMPT_FILE, *members, MODEL_FOLDER, *([MERGED_FOLDER] if can_merge(stored) else [])]
    # The latest start knows of a move that the prompt does not.
    name = backbone or str(run.params.get("backbone", search.settings.backbone))
    with replacing(out, [*entries, ONNX_FOLDER] if onnx else entries, name) as new:
        plugins = carry_plugins(search, stored, new, partial(lacking, to_serve=runs_added_parts(stored)))
        served = [Plugin.read(new / path) for path in plugins] if runs_added_parts(stored) else []
        registry = Registry(served) if onnx else BUILT_IN
        if onnx:
            check_exportable(stored, registry, onnx_precision)
        if stored.described:
            carry_descriptions(search, new, lacking)
        if refit or choice.moved:
            check_data(search, choice, observer)
        copy = new / "backbone" if bundle else None
        loaded = None
        if backbone or refit or bundle or onnx or can_merge(stored):
            loaded = _verified_backbone(stored, name, copy, observer)
            name = loaded.identity.name
        elif name.startswith(LOCAL) and not Path(name.removeprefix(LOCAL)).is_dir():
            note(f"The model cannot be served while {name} is missing. If it has moved, export with --backbone.")
        prompt = replace(stored, backbone=replace(stored.backbone, name=name))

        for (file, member), single in zip(members.items(), prompt.singles, strict=True):
            document = document_of(search, member, single, plugins) | ({"base_classes": "all"} if refit else {})
            write_config(new / file, document, member, refitted=refit, inexact=inexact[file], members=len(members))
        trial = checked = None
        if refit:
            prompt, trial = _refitted([new / file for file in members], stored.select_on, device, observer)
        unchanged = not refit and prompt.backbone == stored.backbone
        (new / PROMPT_FILE).write_bytes(choice.prompt.read_bytes() if unchanged else prompt.to_bytes())
        if loaded and can_merge(prompt):
            observer.stage("Merging the tuned weights")
            write_merged(prompt, loaded, new / MERGED_FOLDER)
        if loaded and onnx:
            observer.stage("Writing the ONNX model")
            for remark in prompt.reservations(CPU.precisions, registry):
                note(remark)
            further = {key: matching_encoder(each, observer) for key, each in prompt.encoders.items()}
            model = OnnxModel(prompt, loaded, further, registry, rate, onnx_precision)
            checked = model.write(new / ONNX_FOLDER, _some_images(search, choice, prompt))
        observer.stage("Writing the MLflow model")
        write_model(new / MODEL_FOLDER, new / PROMPT_FILE, candidate_names(prompt, None), copy or name, served)

    scores = trial or run.datasets.get(choice.dataset) or run.result
    assert scores
    return Export(
        str(out / PROMPT_FILE),
        str(out / CONFIG_FILE),
        str(out / MODEL_FOLDER),
        label(run),
        choice.dataset,
        prompt.members[0].params,
        scores.val,
        scores.test,
        scores.balanced,
        refitted=refit,
        bundled=bundle,
        repeats=not inexact[CONFIG_FILE] and len(members) == 1,
        notes=notes,
        merged=str(out / MERGED_FOLDER) if can_merge(prompt) else None,
        onnx=str(out / ONNX_FOLDER) if onnx else None,
        onnx_check=checked,
        members=len(members),
    )


def _some_images(search: Search, choice: Chosen, prompt: Prompt) -> Iterator[Image.Image]:
    """Yield some of the search's images, its test images first, as far as they are still there."""
    listing = search.listings[choice.dataset]
    with suppress(InputError, OSError, UnusableImageError):
        dataset = load_dataset(choice.data, search.settings.reading)
        examples = {
            each.name: each for each in (*dataset.train, *dataset.val, *dataset.test) if not is_video(each.name)
        }
        tested, others = ([name for name in names if name in examples] for names in (listing.images, listing.pool))
        generator = random.Random(0)
        names = [*generator.sample(tested, len(tested)), *generator.sample(others, len(others))]
        for name in names[:_CHECKED_IMAGES]:
            yield decode(examples[name].read(), prompt.pixels)


def _verified_backbone(prompt: Prompt, name: str, copy: Path | None, observer: Observer) -> Backbone:
    """Return a backbone that has the prompt's weights, having made any copy of it."""
    backbone = matching_backbone(prompt, name, observer)
    if copy:
        observer.stage("Bundling the backbone")
        bundle_backbone(backbone, prompt.names, copy)
        bundle_encoders(prompt, copy)
    return backbone


@contextmanager
def replacing(out: Path, expected: Collection[str], backbone: str) -> Iterator[Path]:
    """Yield an empty folder, whose entries then move to `out`. The expected ones are checked before the work.

    The `backbone` may be the copy in an earlier export, which then has to stay.
    """
    inputs = [Path(backbone.removeprefix(LOCAL))] if backbone.startswith(LOCAL) else []
    receipt = Receipt("export", out, inputs)
    check_outside_runs(out)
    _replaceable(receipt, expected)
    with naming_a_full_disk(out, "Any earlier export is whole."), SearchFolder(out).locked():
        work = Path(tempfile.mkdtemp(prefix=".partial-", dir=out))
        new, old = work / "new", work / "old"
        try:
            new.mkdir()
            old.mkdir()
            yield new
            _swap(receipt, new, old)
            shutil.rmtree(old)
        finally:
            shutil.rmtree(new, ignore_errors=True)
            for folder in (old, work):
                with suppress(OSError):  # what could not be moved back stays
                    folder.rmdir()


def _swap(receipt: Receipt, new: Path, old: Path) -> None:
    out, names = receipt.folder, sorted(entry.name for entry in new.iterdir())
    earlier = _replaceable(receipt, names)
    with ExitStack() as undo:
        with receipt.moving_in(new):
            for origin, target, moving in ((out, old, earlier), (new, out, names)):
                for name in moving:
                    undo.callback(_move_back, origin / name, target / name)
                    (origin / name).rename(target / name)
        undo.pop_all()


def _move_back(origin: Path, target: Path) -> None:
    if not origin.exists():
        target.rename(origin)


def _replaceable(receipt: Receipt, names: Iterable[str]) -> list[str]:
    """Return the entries that must give way, each as a whole."""
    earlier = (PurePosixPath(path).parts[0] for path in receipt.names())
    return receipt.check([*names, *earlier])


def check_data(search: Search, choice: Chosen, observer: Observer) -> None:
    try:
        load_definition(None, {"data": choice.data}, searching=False)
    except InputError as error:
        raise InputError(f"The search's images are not at {choice.data}. Say where they are now: --data D") from error
    observer.stage(f"Comparing {choice.data} with the search's images")
    if not drawn_again(search, choice.dataset, choice.data, [choice.run.drawn]):
        if unlabelled := search.settings.unlabelled:
            raise InputError(
                f"{choice.data} or {unlabelled} no longer holds the images that the search had. Restore them. To "
                "train on other images, export without --refit and --data, and give them to pretune train --config."
            )
        raise InputError(
            f"{choice.data} does not hold the images that the search had. Say where those are: --data D. To train on "
            "other images, export without --refit and --data, and give them to pretune train --config."
        )


def _refitted(
    configs: list[Path], select_on: str, device: str | None, observer: Observer
) -> tuple[Prompt, RunResult | Result]:
    """Train the very files that are exported. The prompt keeps the mark of how its configuration was chosen."""
    overrides = {as_setting("device"): device} if device else {}
    definitions = [load_definition(config, overrides, searching=False) for config in configs]
    prompts, trials = [], []
    for definition in definitions:
        with tempfile.TemporaryDirectory() as folder:
            trials.append(train(definition, Path(folder), None, observer))
            prompts.append(replace(Prompt.load(Path(folder) / PROMPT_FILE), select_on=select_on))
    return Prompt.joined(prompts), averaged(definitions, prompts, observer) if prompts[1:] else trials[0]
