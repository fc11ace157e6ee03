"""A method is a preset of independent parts, with the values that its authors published.

Any parameter that you give overrides the preset. So `method: pre` with `vision: coupled` and `regularizer: prograd` is
a valid configuration. A parameter that does not apply to a configuration is never sampled.

Where a method's authors set a value for each benchmark, so does its preset. `gda`, `tip_adapter`, `mmrl` and `mmrlpp`
also have their authors' crops and views, which are `augment: mild` and `views: 10`, unless you set those.

The learning rates of the presets and of the shipped search files suit CLIP. SigLIP's embeddings are larger, and there
most methods want about ten times the rate, though IVLP and PromptSRC do not. Widen the range of `lr` when you change
the backbone. At that higher rate, `qnet` gave nearly every new image one class, so search its `fusion_skip` too.
"""

from collections.abc import Callable
from typing import NamedTuple

from pretune.data.dataset import PLAIN_TEMPLATE
from pretune.kinds import OneOf, Value
from pretune.parts.core.parameter import AUTO, FROZEN_PROMPT, ByBenchmark, Condition, Parameter, Params


def _with_head(head: str, strength: float | ByBenchmark) -> Callable[[Params], Value | ByBenchmark | None]:
    """A strength means something else to every other head."""
    return lambda params: strength if params["head"] == head else None


def _with_cosine(weights: dict[str, Value]) -> Callable[[Params], ByBenchmark | None]:
    """So does a weight to every other regulariser, which keeps its own."""
    return lambda params: ByBenchmark(0.5, weights) if params["regularizer"] == "cosine" else None


_IVLP = {"depth": 9, "vision": "independent", "lr": 0.0025, "epochs": 20, "batch_size": 4}
_MAPLE = {"context_length": 2, "depth": 9, "vision": "coupled", "lr": 0.0035, "epochs": 5, "batch_size": 4}
_DEPT = {"head": "dept", "head_strength": _with_head("dept", 0.7), "lr": 0.0035, "epochs": 10, "batch_size": 4}
_A5_CONTEXT = {"context_length": 32, "init": "random", "class_position": "middle"}
_A5_HEAD = {"temporal": True, "temporal_residual": False, "temporal_spread": 0.01}
_VIDEO = {"optimizer": "adamw", "temporal_layers": 1}
# These two train for a number of steps. Their epochs only cut that into parts, for pruning and checkpoints.
_BY_STEPS = {"optimizer": "adamw", "lr": 2e-4, "weight_decay": 0.01, "epochs": 20, "template": PLAIN_TEMPLATE}
_SECOND_STAGE = {"head": "prototypes", "head_strength": _with_head("prototypes", 1.0)}
_SKIPPING = {"skip_classes": True, "one_class_batches": True, "batch_size": 4}
_SKIP_RATES = {"lr": 2e-5, "warm_up_rate": 1e-6, "tuning_rate": 1.0, "tuning_image_rate": 0.25}
_MMRL = {"regularizer": "cosine", "optimizer": "adamw", "lr": 1e-3, "epochs": 10, "batch_size": 4}

_TEXTURE = "a photo of a {}, a type of texture."
_PROGRAD_WORDS = {
    "dtd": "a texture of",
    "eurosat": "a centered satellite photo of",
    "fgvc_aircraft": "a type of aircraft, a photo of a",
    "food101": "a type of food, a photo of",
    "oxford_flowers": "a type of flower, a photo of a",
    "oxford_pets": "a type of pet, a photo of a",
    "ucf101": "a photo of a person doing",
}
_TCP_WORDS = {
    "dtd": "{} texture.",
    "fgvc_aircraft": "{}, a type of aircraft.",
    "food101": "{}, a type of food.",
    "oxford_flowers": "{}, a type of flower.",
    "oxford_pets": "{}, a type of pet.",
    "stanford_cars": "{}, a type of car",
    "ucf101": "person doing {}.",
}
_TCP_TEACHERS = {
    "dtd": _TEXTURE,
    "fgvc_aircraft": "a photo of an aircraft {}.",
    "food101": "a photo of a {}, a type of food.",
}

# The authors' values. One changes only if it is found not to be theirs.
PRESETS: dict[str, Params] = {
    "zeroshot": {},
    "coop": {"epochs": 200},
    "pre": {"encoder": "bilstm", "epochs": 50},
    "kgcoop": {
        "regularizer": "anchor",
        "epochs": 100,
        "batch_size": 128,
        "template": ByBenchmark(None, {"dtd": _TEXTURE}),
    },
    "prograd": {
        "regularizer": "prograd",
        "epochs": 100,
        "context_length": 16,
        "context_padding": "zeros",
        "init": ByBenchmark("a photo of a", _PROGRAD_WORDS),
        "template": ByBenchmark(None, {name: f"{words} {{}}." for name, words in _PROGRAD_WORDS.items()}),
    },
    "cocoop": {"fusion": "add", "epochs": 10, "batch_size": 1},
    "ivlp": _IVLP,
    "maple": _MAPLE,
    "promptsrc": _IVLP | {"regularizer": "self"},
    # A reconstruction: the depth fits the published parameter count, and the schedule is a guess.
    "qnet": _MAPLE | {"fusion": "quaternion", "depth": 7, "epochs": 7, "batch_size": 1},
    # GDA's base-to-new script, and the strength that it chose on every seed of EuroSAT.
    "gda": {
        "head": "gda",
        "head_strength": _with_head("gda", ByBenchmark(AUTO, {"eurosat": 0.1})),
        "gda_shrinkage": False,
        "gda_unseen": True,
    },
    "tip_adapter": {"head": "tip_adapter"},
    "clap": {"head": "clap", "head_strength": _with_head("clap", 1.0)},
    # No paper's: the frozen model with a head, whichever that is.
    "frozen": {"head": "kernel"},
    FROZEN_PROMPT: {},
    # On KgCoOp.
    "dept": _DEPT | {"regularizer": "anchor", "regularizer_weight": 2.0},
    "tcp": {
        "tcp": True,
        "init": "random",
        "name_words": ByBenchmark("{}.", _TCP_WORDS),
        "template": ByBenchmark(None, _TCP_TEACHERS),
        "regularizer": "anchor",
        "optimizer": "adam",
        "epochs": 50,
        "keep_short_batch": True,
    },
    # Its first stage alone, which sees no image.
    "anchoropt": {
        "context_length": 1,
        "init": "random",
        "name_words": "of {}.",
        "regularizer": "mimic",
        "description_weight": 1.0,
        "epochs": 100,
    },
    # The heads of these three, on a frozen image tower. temporal.py lists what that leaves out.
    "actionclip": _VIDEO | {"temporal_layers": 6, "lr": 5e-5, "weight_decay": 0.2, "epochs": 50, "batch_size": 128},
    "xclip": _VIDEO | {"lr": 8e-5, "weight_decay": 0.001, "epochs": 30, "label_smoothing": 0.1},
    "a5": _VIDEO | _A5_CONTEXT | _A5_HEAD | {"lr": 1e-4, "weight_decay": 0.01, "batch_size": 64},
    "lora": _BY_STEPS | {"tuning": "lora", "steps_per_shot": 500},
    "2sfs": _BY_STEPS | _SECOND_STAGE | {"tuning": "norms", "outer_norms": False, "steps_per_shot": 180},
    "mmrl": {
        **_MMRL,
        "tuning": "mmrl",
        "mmrl_width": ByBenchmark(512, {"eurosat": 2048}),
        "regularizer_weight": _with_cosine({"dtd": 6.0, "eurosat": 0.01, "oxford_flowers": 4.0}),
    },
    "mmrlpp": {
        **_MMRL,
        "tuning": "mmrlpp",
        "mmrl_renewal": ByBenchmark(0.9, {"caltech101": 0.6, "eurosat": 0.2, "oxford_flowers": 0.4}),
        "regularizer_weight": _with_cosine({"caltech101": 3.0, "dtd": 7.0, "eurosat": 0.01, "oxford_flowers": 7.0}),
    },
    "skip_tuning": _SKIPPING | _SKIP_RATES | {"tuning": "layers", "epochs": 20},
}

CROPS: dict[str, Params] = {
    method: {"augment": "mild", "views": 10} for method in ("gda", "tip_adapter", "mmrl", "mmrlpp")
}
"""By method, the settings for images that it has unless the user gives them."""


_NAMES = "CoOp PRE KgCoOp ProGrad CoCoOp IVLP MaPLe PromptSRC QNet GDA CLAP DePT TCP ActionCLIP A5 2SFS MMRL"
_TITLES = {name.lower(): name for name in _NAMES.split()} | {
    "zeroshot": "Zero-shot",
    "tip_adapter": "Tip-Adapter",
    "xclip": "X-CLIP",
    "anchoropt": "AnchorOPT, first stage",
    "mmrlpp": "MMRL++",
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
    "prograd": About("A context of 16 vectors, with `regularizer: prograd`", "8,192", "ProGrad (Zhu et al., 2023)"),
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
    "anchoropt": About(
        "One vector before `of` and the name, with `regularizer: mimic`",
        "512",
        "The first stage of AnchorOPT (Li et al., 2025)",
    ),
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
        "61,440, and 512 for each class",
        "2SFS (Farina et al., 2025)",
    ),
    "mmrl": About(
        "The `template` with `tuning: mmrl` from layer 6, and `regularizer: cosine`",
        "4,992,256",
        "MMRL (Guo and Gu, 2025)",
    ),
    "mmrlpp": About("`mmrl` with `tuning: mmrlpp`", "813,312", "MMRL++ (Guo and Gu, 2025)"),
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
