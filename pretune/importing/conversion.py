"""An import turns a checkpoint, and what you say about it, into a prompt file.

PRE's encoder and MaPLe's maps are applied once, and only the vectors that they give are stored. The prompt records its
method and its structure, but no training values such as `lr` or `epochs`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from pretune.backbone.loading import Backbone, load_backbone
from pretune.backbone.tokenizer import Ids, Tokenizer
from pretune.data.classes import Classes
from pretune.data.files import DEFAULT_FRAMES
from pretune.errors import InputError, bullets, some
from pretune.importing.checkpoint import read_checkpoint
from pretune.importing.layouts import Layout, recognise
from pretune.importing.request import ImportRequest
from pretune.importing.sentences import frozen_words, name_ending, read_endings, settle_init, spelled
from pretune.model.feasibility import check_parts
from pretune.model.prompt import Member, Prompt
from pretune.model.scorer import Model
from pretune.observer import Observer
from pretune.ownership import check_replaceable, nothing_is_own
from pretune.parts.core.arguments import Towers
from pretune.parts.core.parameter import Params
from pretune.parts.core.registry import BUILT_IN
from pretune.paths import user_path, write_atomically
from pretune.store.folder import check_outside_runs

# The other parameters bear only on training, and a preset's values need not be the ones that were used.
_RECORDED = (
    *("method", "context_length", "init", "class_position", "name_words"),
    *("encoder", "shared", "residual", "bottleneck", "layers", "fusion", "depth", "vision"),
)
_NAME_MAY_MOVE = ("coop", "prograd", "kgcoop", "pre")


def check_keys(tensors: Mapping[str, Tensor], layout: Layout) -> None:
    """Find all that can be found without the backbone, which may take minutes to download."""
    wanted = [layout.start_key, layout.ending_key]
    for source in layout.sources.values():
        wanted += [source] if isinstance(source, str) else source
    problems = [f"{key} is missing" for key in wanted if key not in tensors]
    problems += [f"{key} is not known" for key in tensors if key not in wanted and key not in layout.ignored]
    if problems:
        raise InputError(
            f"The keys are not exactly those of {layout.params['method']}, so the prompt would not be the one that was "
            f"trained. Give a checkpoint of the method's published code, or rename the keys:{bullets(problems, 20)}"
        )
    if unusable := [key for key in wanted if not _is_finite(tensors[key])]:
        raise InputError(
            "These weights hold NaN or infinity, or are not plain floating-point tensors. If training diverged, "
            f"import an earlier epoch, or train again at a lower rate:{bullets(unusable, 20)}"
        )


def prompt_tensors(
    tensors: Mapping[str, Tensor], layout: Layout, params: Params, backbone: Backbone
) -> dict[str, Tensor]:
    """Return a prompt's tensors, in float32."""
    with torch.random.fork_rng(devices=[]):
        model = Model(BUILT_IN.parts_of(params), Towers(backbone.text, backbone.image), [])
    problems = []
    for name, weight in model.state_dict().items():
        source = layout.sources[name]
        keys, shape = ([source], weight.shape) if isinstance(source, str) else (source, weight.shape[1:])
        problems += [
            f"{key} has shape {[*tensors[key].shape]}, not {[*shape]}" for key in keys if tensors[key].shape != shape
        ]
    if problems:
        raise InputError(
            f"These weights do not fit {params['method']} on {backbone.identity.name}. "
            f"Name the model that they were trained on with --backbone:{bullets(problems, 20)}"
        )
    model.load_state_dict(
        {
            name: tensors[source] if isinstance(source, str) else torch.stack([tensors[key].float() for key in source])
            for name, source in layout.sources.items()
        }
    )
    return model.tensors()


def _is_finite(tensor: Tensor) -> bool:
    plain = tensor.is_floating_point() and tensor.layout == torch.strided and tensor.is_cpu
    return plain and bool(tensor.float().isfinite().all())


@dataclass(frozen=True)
class Imported:
    """The prompt that an import wrote, and what was assumed for it."""

    prompt: str
    """The path of the prompt file."""
    checkpoint: str
    """The path of the file that was read."""
    epoch: int | None
    """The epoch at which the checkpoint was saved, if it says."""
    backbone: str
    """The name of the model."""
    params: Params
    """The method and the structure that the prompt records."""
    classes: dict[str, list[str]]
    """The `base` names and the `new` names that were stored."""
    notes: list[str]
    """Sentences on what was assumed."""


def import_prompt(typed: str | Path, out: str | Path, request: ImportRequest, observer: Observer) -> Imported:
    target = user_path(out)
    _check_free(target)
    checkpoint = read_checkpoint(typed)
    layout = recognise(checkpoint.tensors, request.given.get("method"))
    check_keys(checkpoint.tensors, layout)
    params = BUILT_IN.configure(request.given | layout.params)
    _check_given(request.given, params)

    observer.stage(f"Loading {request.backbone}")
    backbone = load_backbone(request.backbone)
    tokenizer, classes, length = backbone.text.tokenizer, request.classes, params["context_length"]
    endings = read_endings(checkpoint.tensors, layout, backbone)
    check_parts(BUILT_IN.parts_of(_recorded(params)), backbone)
    params["init"] = settle_init(request.given.get("init"), length, endings, classes.names, tokenizer)
    frozen = frozen_words(params["init"], length, tokenizer)
    if frozen and params["class_position"] != "end":
        raise InputError(
            f"class_position: the frozen text '{spelled(frozen, tokenizer)}' follows this context, and the published "
            "code would take it for the class name anywhere but at the end. Only class_position=end can be imported."
        )
    parts = BUILT_IN.parts_of(params)
    parts.sentences(classes.names, tokenizer)  # refuses a name that does not fit

    tensors = prompt_tensors(checkpoint.tensors, layout, params, backbone)
    prompt = Prompt(
        [Member(tensors, _recorded(params), parts.for_inference().names())],
        backbone.identity,
        {"base": classes.base, "new": classes.new},
        classes.own,
        "backbone",
        DEFAULT_FRAMES,
    )
    notes = _assumptions(layout, request.given)
    if frozen:
        notes.append(f"The frozen text '{spelled(frozen, tokenizer)}' follows the context, as in the checkpoint.")
    notes += _class_notes(classes, [ending[len(frozen) :] for ending in endings], tokenizer)
    for note in notes:
        observer.note(note)
    _check_free(target)  # again, since a backbone's download may have taken minutes
    write_atomically(target, prompt.to_bytes())
    return Imported(
        str(target),
        str(checkpoint.path),
        checkpoint.epoch,
        backbone.identity.name,
        prompt.params,
        prompt.classes,
        notes,
    )


def _recorded(params: Params) -> Params:
    return {name: value for name, value in params.items() if name in _RECORDED}


def _check_free(target: Path) -> None:
    check_outside_runs(target)
    remedy = "name a new file with --out, since an import overwrites nothing"
    check_replaceable("pretune import", target.parent, [target], nothing_is_own, remedy)


def _check_given(given: Params, params: Params) -> None:
    method = params["method"]
    if "residual" in given and method != "pre":
        raise InputError(f"residual: only PRE has an encoder to skip, and this is {method}. Remove it.")
    if params["class_position"] != "end" and method not in _NAME_MAY_MOVE:
        raise InputError(f"class_position: {method} always has the class name at the end. Remove it.")


def _assumptions(layout: Layout, given: Params) -> list[str]:
    method, notes = layout.params["method"], list(layout.notes)
    if method in _NAME_MAY_MOVE and "class_position" not in given:
        notes.append("Assumed that the class name stood at the end. If not, use --set class_position=middle or front.")
    if method == "pre" and "residual" not in given:
        notes.append("Assumed that the context was added to the encoder's output. If not, use --set residual=false.")
    return notes


def _class_notes(classes: Classes, trained: list[Ids], tokenizer: Tokenizer) -> list[str]:
    listed = some([spelled(ending, tokenizer).rstrip(" .") for ending in trained])
    if not classes.names:
        return [
            f"No class names are stored, so predict needs --classes, and every class counts as new. The checkpoint "
            f"was trained on {len(trained)}: {listed}. --data or --classes stores them."
        ]
    if {name_ending(name, tokenizer) for name in classes.base} != set(trained):
        return [
            f"The {len(classes.base)} base classes will be marked as trained on, but they are not the checkpoint's "
            f"{len(trained)}: {listed}. Unless they are only worded otherwise, correct --classes or base_classes."
        ]
    return []
