"""A checkpoint's keys show which method wrote it, and where each of its weights belongs.

| Method | It is recognised by | What is ignored |
| --- | --- | --- |
| `coop`, `prograd` | `ctx`, and no other weights | Nothing |
| `kgcoop` | `bias_vectors` | `bias_vectors` and `meta_net.*` |
| `cocoop` | `meta_net.*` without `bias_vectors` | Nothing |
| `pre` | A BiLSTM's or an MLP's weights, under any prefix | Nothing |
| `maple` | `prompt_learner.proj.*` and `prompt_learner.compound_*` | The frozen CLIP |
| `promptsrc` | `prompt_learner.ZS_image_encoder.*` | The frozen CLIP, with both image towers |
| `ivlp` | `prompt_learner.ctx` in any other case. Vision prompts may be absent | The frozen CLIP |

These checkpoints are refused:

- One with a missing or unknown key, a wrong shape, NaN or infinity. `token_prefix` and `token_suffix` are required.
- One with class-specific contexts (CSC).
- One whose vision prompts differ in length or depth from its text prompts.
- One without encoder weights, if you give `--method pre`. PRE does not save its "separate" encoders, so such a file
  looks like CoOp's and would be imported as a different prompt. That is why you should always give `--method pre` for
  PRE's files.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from pretune.errors import InputError, some
from pretune.parts.core.parameter import Params

_LEARNER = "prompt_learner."
_AFFINE = ("weight", "bias")
_FROZEN_CLIP = re.compile(
    r"logit_scale|(text_encoder|image_encoder|prompt_learner\.ZS_image_encoder)\."
    r"(class_embedding|positional_embedding|text_projection|proj|(conv1|ln_pre|ln_post|ln_final)\.(weight|bias)"
    r"|transformer\.resblocks\.\d+\.(attn\.in_proj_|(attn\.out_proj|ln_[12]|mlp\.c_fc|mlp\.c_proj)\.)(weight|bias))"
)
_UNUSED_BY_KGCOOP = re.compile(r"bias_vectors|meta_net\..+")
_LSTM = re.compile(r"(.*\.)(?:weight|bias)_(?:ih|hh)_l(\d)(?:_reverse)?")
_MLP = re.compile(r"(.*\.module\.)[02]\.(?:weight|bias)")

# The method that the keys suggest, and the others that leave the same keys.
_ALIKE = {"coop": ("prograd", "kgcoop"), "ivlp": ("promptsrc",)}

Sources = dict[str, str | list[str]]
"""For each weight of the model, its key in the checkpoint, or one key for each of its layers."""


@dataclass(frozen=True)
class Layout:
    """What a checkpoint's keys mean: which method wrote them, and where each weight belongs."""

    params: Params
    """The method, and the structure that the weights show."""
    sources: Sources
    start_key: str
    ending_key: str
    """These two hold the embeddings before and after the context, a row for each training class."""
    ignored: frozenset[str]
    notes: list[str]


def recognise(tensors: Mapping[str, Tensor], method: str | None) -> Layout:
    """Say which keys there should be. Whether they are all there, and alone, is for `weights` to check."""
    # The deep methods save the whole model, and the others only their prompt learner.
    inside = _LEARNER if any(key.startswith(_LEARNER) for key in tensors) else ""
    found = _method_of(tensors, whole_model=bool(inside))
    _check_method(method or found, found)
    structure, sources = _STRUCTURES[found](tensors) if found in _STRUCTURES else ({}, {})
    unused = None
    if inside:
        unused = _FROZEN_CLIP
    elif "bias_vectors" in tensors:
        unused = _UNUSED_BY_KGCOOP

    notes = []
    if not method and found == "coop":
        notes.append(
            "Assumed CoOp. ProGrad leaves the same keys and predicts alike: --method prograd records it. So does PRE "
            "with separate encoders, whose prompt cannot be rebuilt."
        )
    if structure.get("vision") == "none":
        notes.append("The checkpoint has no vision prompts, so only the text tower is prompted.")
    return Layout(
        {"method": method or found, "context_length": _context_length(tensors, f"{inside}ctx"), **structure},
        {"context": f"{inside}ctx", **sources},
        f"{inside}token_prefix",
        f"{inside}token_suffix",
        frozenset(key for key in tensors if unused and unused.fullmatch(key)),
        notes,
    )


def _method_of(keys: Iterable[str], *, whole_model: bool) -> str:
    def has(pattern: str | re.Pattern[str]) -> bool:
        return bool(_matches(pattern, keys))

    if whole_model:
        if has(r"prompt_learner\.(proj\.|compound_).+"):
            return "maple"
        return "promptsrc" if has(r"prompt_learner\.ZS_image_encoder\..+") else "ivlp"
    if has(_LSTM) or has(_MLP):
        return "pre"
    if has("bias_vectors"):  # KgCoOp saves a meta-net too, but never runs it
        return "kgcoop"
    return "cocoop" if has(r"meta_net\..+") else "coop"


def _check_method(method: str, found: str) -> None:
    if method == "pre" and found in ("coop", "kgcoop"):
        raise InputError(
            "--method pre needs the weights of a BiLSTM or an MLP, and this checkpoint has none. PRE does not save "
            "its 'separate' encoders, so such a prompt cannot be rebuilt. Train it again with a shared encoder."
        )
    if method not in (found, *_ALIKE.get(found, ())):
        raise InputError(f"--method is {method}, but the keys are those of {found}. Leave it out, or check the file.")


def _context_length(tensors: Mapping[str, Tensor], key: str) -> int:
    if key not in tensors:
        raise InputError(
            f"The checkpoint has no context '{key}' among its keys: {some([*tensors])}. "
            "Give one that CoOp, ProGrad, KgCoOp, CoCoOp, PRE, MaPLe, IVLP or PromptSRC wrote."
        )
    context = tensors[key]
    if context.dim() == 3:
        raise InputError(
            f"'{key}' holds a context for each of {len(context)} classes, and a prompt has one for all of them. "
            "Train again without class-specific contexts (CSC False)."
        )
    if context.dim() != 2 or not len(context):
        raise InputError(f"'{key}' has shape {[*context.shape]}, not [tokens, width]. Check the file.")
    return len(context)


def _cocoop(_: Mapping[str, Tensor]) -> tuple[Params, Sources]:
    return {"fusion": "add"}, _linears(
        {"fusion.meta_net.0": "meta_net.linear1", "fusion.meta_net.2": "meta_net.linear2"}
    )


def _pre(tensors: Mapping[str, Tensor]) -> tuple[Params, Sources]:
    """The encoder's own name is taken from the file, since PRE's published weights come from an earlier trainer."""
    if lstm := _matches(_LSTM, tensors):
        layers = 1 + max(int(match[2]) for match in lstm)
        names = [
            f"{kind}_{gate}_l{layer}{direction}"
            for layer in range(layers)
            for direction in ("", "_reverse")
            for kind in _AFFINE
            for gate in ("ih", "hh")
        ]
        return {"encoder": "bilstm", "layers": layers}, {f"encoder.0.{name}": lstm[0][1] + name for name in names}
    prefix = _matches(_MLP, tensors)[0][1]
    bias = tensors.get(f"{prefix}0.bias")
    return (
        {"encoder": "mlp", "layers": 1} | ({"bottleneck": bias.numel()} if bias is not None and bias.numel() else {}),
        _linears({"encoder.0.0.0": f"{prefix}0", "encoder.0.0.3": f"{prefix}2"}),
    )


def _maple(tensors: Mapping[str, Tensor]) -> tuple[Params, Sources]:
    deeper = 1 + _highest(r"prompt_learner\.compound_prompt(?:s_text|_projections)\.(\d{1,2})(?:\.\w+)?", tensors, -1)
    maps = ["proj", *(f"compound_prompt_projections.{index}" for index in range(deeper))]
    sources = _linears({f"vision.{layer}": _LEARNER + name for layer, name in enumerate(maps)})
    if deeper:
        sources["deep"] = [f"{_LEARNER}compound_prompts_text.{index}" for index in range(deeper)]
    return {"depth": 1 + deeper, "vision": "coupled"}, sources


def _independent(tensors: Mapping[str, Tensor]) -> tuple[Params, Sources]:
    def deeper(tower: str) -> list[str]:
        last = _highest(rf"{tower}_encoder\.transformer\.resblocks\.(\d{{1,2}})\.VPT_shallow", tensors, 0)
        return [f"{tower}_encoder.transformer.resblocks.{layer}.VPT_shallow" for layer in range(1, last + 1)]

    text, vision = [f"{_LEARNER}ctx", *deeper("text")], ["image_encoder.VPT", *deeper("image")]
    sources: Sources = {"deep": text[1:]} if text[1:] else {}
    if not tensors.keys() & vision:
        return {"depth": len(text), "vision": "none"}, sources
    remedy = "and pretune has one value for both towers. Import a model that was trained with the two equal."
    if len(text) != len(vision):
        raise InputError(f"The prompts' depth is {len(text)} for text and {len(vision)} for vision, {remedy}")
    pair = [tensors[keys[0]] for keys in (text, vision) if keys[0] in tensors]
    if [each.dim() for each in pair] == [2, 2] and len(pair[0]) != len(pair[1]):
        raise InputError(f"The prompts' length is {len(pair[0])} for text and {len(pair[1])} for vision, {remedy}")
    return {"depth": len(text), "vision": "independent"}, sources | {"vision": vision}


_STRUCTURES = {"cocoop": _cocoop, "pre": _pre, "maple": _maple, "ivlp": _independent, "promptsrc": _independent}


def _linears(names: Mapping[str, str]) -> Sources:
    return {f"{ours}.{part}": f"{theirs}.{part}" for ours, theirs in names.items() for part in _AFFINE}


def _matches(pattern: str | re.Pattern[str], keys: Iterable[str]) -> list[re.Match[str]]:
    return [match for key in keys if (match := re.fullmatch(pattern, key))]


def _highest(pattern: str, keys: Iterable[str], default: int) -> int:
    return max((int(match[1]) for match in _matches(pattern, keys)), default=default)
