"""A method is a preset of independent parts, with the values that its authors published.

Any parameter that you give overrides the preset. So `method: pre` with `vision: coupled` and `regularizer: prograd` is
a valid configuration. A parameter that does not apply to a configuration is never sampled.

The learning rates of the presets and of the shipped search files suit CLIP. SigLIP's embeddings are larger, and there
most methods want about ten times the rate, though IVLP and PromptSRC do not. Widen the range of `lr` when you change
the backbone.
"""

from collections.abc import Callable
from typing import NamedTuple

from pretune.kinds import OneOf, Value
from pretune.parts.core.parameter import AUTO, FROZEN_PROMPT, Condition, Parameter, Params


def _with_head(head: str, strength: float) -> Callable[[Params], Value]:
    """A strength means something else to every other head."""
    return lambda params: strength if params["head"] == head else AUTO


_IVLP = {"depth": 9, "vision": "independent", "lr": 0.0025, "epochs": 20, "batch_size": 4}
_MAPLE = {"context_length": 2, "depth": 9, "vision": "coupled", "lr": 0.0035, "epochs": 5, "batch_size": 4}
_DEPT = {"head": "dept", "head_strength": _with_head("dept", 0.7), "lr": 0.0035, "epochs": 10, "batch_size": 4}
_A5_CONTEXT = {"context_length": 32, "init": "random", "class_position": "middle"}
_A5_HEAD = {"temporal": True, "temporal_residual": False, "temporal_spread": 0.01}
_VIDEO = {"optimizer": "adamw", "temporal_layers": 1}
# These two train for a number of steps. Their epochs only cut that into parts, for pruning and checkpoints.
_BY_STEPS = {"optimizer": "adamw", "lr": 2e-4, "weight_decay": 0.01, "epochs": 20}
_SECOND_STAGE = {"head": "prototypes", "head_strength": _with_head("prototypes", 1.0)}
_SKIPPING = {"skip_classes": True, "one_class_batches": True, "batch_size": 4}
_SKIP_RATES = {"lr": 2e-5, "warm_up_rate": 1e-6, "tuning_rate": 1.0, "tuning_image_rate": 0.25}

# Published values: these never change.
PRESETS: dict[str, Params] = {
    "zeroshot": {},
    "coop": {"epochs": 200},
    "pre": {"encoder": "bilstm", "epochs": 50},
    "kgcoop": {"regularizer": "anchor", "epochs": 100, "batch_size": 128},
    "prograd": {"regularizer": "prograd", "epochs": 100},
    "cocoop": {"fusion": "add", "epochs": 10, "batch_size": 1},
    "ivlp": _IVLP,
    "maple": _MAPLE,
    "promptsrc": _IVLP | {"regularizer": "self"},
    # A reconstruction: the depth fits the published parameter count, and the schedule is a guess.
    "qnet": _MAPLE | {"fusion": "quaternion", "depth": 7, "epochs": 7, "batch_size": 1},
    # GDA's base-to-new script.
    "gda": {"head": "gda", "gda_shrinkage": False, "gda_unseen": True},
    "tip_adapter": {"head": "tip_adapter"},
    "clap": {"head": "clap", "head_strength": _with_head("clap", 1.0)},
    # No paper's: the frozen model with a head, whichever that is.
    "frozen": {"head": "kernel"},
    FROZEN_PROMPT: {},
    # On KgCoOp.
    "dept": _DEPT | {"regularizer": "anchor", "regularizer_weight": 2.0},
    "tcp": {"tcp": True, "init": "random", "regularizer": "anchor", "optimizer": "adam", "epochs": 50},
    # The heads of these three, on a frozen image tower. temporal.py lists what that leaves out.
    "actionclip": _VIDEO | {"temporal_layers": 6, "lr": 5e-5, "weight_decay": 0.2, "epochs": 50, "batch_size": 128},
    "xclip": _VIDEO | {"lr": 8e-5, "weight_decay": 0.001, "epochs": 30, "label_smoothing": 0.1},
    "a5": _VIDEO | _A5_CONTEXT | _A5_HEAD | {"lr": 1e-4, "weight_decay": 0.01, "batch_size": 64},
    "lora": _BY_STEPS | {"tuning": "lora", "steps_per_shot": 500},
    "2sfs": _BY_STEPS | _SECOND_STAGE | {"tuning": "norms", "steps_per_shot": 180},
    "mmrl": {
        "tuning": "mmrl",
        "regularizer": "cosine",
        "optimizer": "adamw",
        "lr": 1e-3,
        "epochs": 10,
        "batch_size": 4,
    },
    "skip_tuning": _SKIPPING | _SKIP_RATES | {"tuning": "layers", "epochs": 20},
}


_NAMES = "CoOp PRE KgCoOp ProGrad CoCoOp IVLP MaPLe PromptSRC QNet GDA CLAP DePT TCP ActionCLIP A5 2SFS MMRL"
_TITLES = {name.lower(): name for name in _NAMES.split()} | {
    "zeroshot": "Zero-shot",
    "tip_adapter": "Tip-Adapter",
    "xclip": "X-CLIP",
    "lora": "CLIP-LoRA",
    "skip_tuning": "Skip Tuning",
    "frozen": "Frozen model",
    FROZEN_PROMPT: "Frozen prompt",
}


def title_of(method: str) -> str:
    """Return a method's name as papers print it."""
    return _TITLES.get(method, method)


class About(NamedTuple):
    """What the reference says of a method."""

    summary: str
    trained: str
    """The number of trained parameters on CLIP ViT-B/16."""
    source: str


_ZHOU = "(Zhou, Yang, Loy and Liu, 2022)"
ABOUT = {
    "zeroshot": About("The `template`, with nothing trained", "0", "CLIP (Radford et al., 2021)"),
    "coop": About("A learned context", "2,048", f"CoOp {_ZHOU}"),
    "pre": About(
        "`coop` with `encoder: bilstm`",
        "1,579,008",
        "Pham et al., *PRE: Vision-Language Prompt Learning with Reparameterization Encoder*",
    ),
    "kgcoop": About("`coop` with `regularizer: anchor`", "2,048", "KgCoOp (Yao, Zhang and Xu, 2023)"),
    "prograd": About("`coop` with `regularizer: prograd`", "2,048", "ProGrad (Zhu et al., 2023)"),
    "cocoop": About("`coop` with `fusion: add`", "35,360", f"CoCoOp {_ZHOU}"),
    "ivlp": About("Nine layers of prompts, with `vision: independent`", "46,080", "The baseline in PromptSRC's code"),
    "maple": About("Nine layers of prompts, with `vision: coupled`", "3,555,072", "MaPLe (Khattak et al., 2023)"),
    "promptsrc": About("`ivlp` with `regularizer: self`", "46,080", "PromptSRC (Khattak et al., 2023)"),
    "qnet": About(
        "A [reconstruction](#fusions): `maple` at depth 7, with `fusion: quaternion`",
        "2,929,952",
        "The supplement of Shi, Xu, Jia and Ma, *Prompt Learning with Quaternion Networks*",
    ),
    "gda": About("The `template` with `head: gda`, and no epochs", "0", "GDA (Wang et al., 2024)"),
    "tip_adapter": About(
        "The `template` with `head: tip_adapter`, and no epochs", "0", "Tip-Adapter (Zhang et al., 2022)"
    ),
    "clap": About(
        "The `template` with `head: clap`, and no epochs", "512 for each class", "CLAP (Silva-Rodríguez et al., 2024)"
    ),
    "frozen": About(
        "The `template` with `head: kernel`, or any other head that you set, and no epochs", "0", "pretune's own"
    ),
    FROZEN_PROMPT: About(
        "The `template`, with epochs for the parts that you switch on, so that those are trained alone",
        "Those of the parts",
        "pretune's own",
    ),
    "dept": About("`kgcoop` with `head: dept`", "4,096, and 513 for each class", "DePT (Zhang et al., 2024)"),
    "tcp": About("`kgcoop` with prompts of each class's own", "331,904", "TCP (Yao, Zhang and Xu, 2024)"),
    "actionclip": About(
        "The `template` with a temporal head of six layers", "18,918,400", "ActionCLIP (Wang, Xing and Liu, 2021)"
    ),
    "xclip": About("The `template` with a temporal head of one layer", "3,156,480", "X-CLIP (Ni et al., 2022)"),
    "a5": About(
        "A context of 32 vectors around the class name, and a temporal head of one layer",
        "3,172,864",
        "Ju, Han, Zheng, Zhang and Xie, 2022",
    ),
    "lora": About(
        "The `template` with `tuning: lora` in all the layers, for 500 steps for each shot",
        "184,320",
        "CLIP-LoRA (Zanella and Ben Ayed, 2024)",
    ),
    "2sfs": About(
        "The `template` with `tuning: norms` for 180 steps for each shot, and then `head: prototypes` for 120",
        "65,536, and 512 for each class",
        "2SFS (Farina et al., 2025)",
    ),
    "mmrl": About(
        "The `template` with `tuning: mmrl` from layer 6, and `regularizer: cosine`",
        "4,992,256",
        "MMRL (Guo and Gu, 2025)",
    ),
    "skip_tuning": About(
        "The `template` with `tuning: layers` from layer 7, `skip_classes` and `one_class_batches`",
        "62,099,456",
        "Skip Tuning (Wu et al., 2025)",
    ),
}

METHOD = Parameter("pre", "The preset that supplies the other defaults.", kind=OneOf(PRESETS))
BASED_ON = Parameter(
    "coop",
    "The preset that supplies whatever a method of your own leaves out.",
    when=Condition("a method of your own", ("method",), lambda params: params["method"] not in PRESETS),
    kind=OneOf([name for name in PRESETS if name != "zeroshot"]),
)
