"""All that is known of earlier formats. Each function brings one stored document up to today's, and writes nothing.

The tables here are frozen. They hold the values that old results were made with, whatever the defaults are today.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

FORMAT_VERSION = 3

Document = dict[str, Any]

# What each format did before a setting could say otherwise.
_SETTINGS_BEFORE_3 = {
    "literal": True,
    "near_copies": False,
    "stratify": False,
    "deep_colour": False,
    "fourth_band": "alpha",
    "quick_jpeg": False,
    "end_early": False,
    "average_seeds": False,
}
_SETTINGS_BEFORE_2 = {"clean_text": False, "pixel_range": "each", "distinct_leaders": False}
_RETIRED = ("cuda_graphs", "resources.pack")
_PLAIN_TEMPLATE = "a photo of a {}."
_TOO_COSTLY = "It takes more than max_gflops allows"

_RESHIPPED = ("asha.first_rung", "val_shots", "views", "plugins")
"""The settings whose stored values may differ from today's though no shipped file gives them now."""

_SHIPPED_IN_2: dict[str, Document] = {
    "classifier": {
        "encoders": None,
        "head_reads": None,
        "kernel_ridge": [0.03, 0.25, 1],
        "kernel_prior": None,
        "kernel_shrinkage": None,
    },
    "encoders": {"head": None},
    "best": {
        "encoders": None,
        "asha": True,
        "asha.first_rung": 0.33,
        "blend": True,
        "blend_unseen": 0.25,
        "unseen_centring": None,
        "head": ["gda", "linear", "tip_adapter", "clap"],
        "kernel_ridge": None,
        "kernel_prior": None,
        "kernel_shrinkage": None,
        "regularizer_weight": {"low": 4.0, "high": 16.0, "log": True},
    },
}
"""What the shipped spaces had then, where that has changed."""


def _has_epochs(params: Document) -> bool:
    return "epochs" in params


def _has_context(params: Document) -> bool:
    return "context_length" in params


# The parameters that came after format 1, where each applies, and what training did without it.
_PARAMETERS: list[tuple[Callable[[Document], bool], Document]] = [
    (_has_context, {"tcp": False}),
    (_has_epochs, {"tuning": "none", "one_class_batches": False, "optimizer": "sgd", "label_smoothing": 0.0}),
    (_has_epochs, {"blend": False}),
    (lambda params: _has_epochs(params) and params["method"] not in ("actionclip", "xclip"), {"temporal": False}),
    (lambda params: params.get("epochs", 0) > 1, {"steps_per_shot": 0}),
    (lambda params: params.get("steps_per_shot") == 0, {"total_steps": 0}),
    (
        lambda params: _has_epochs(params) and not (params.get("steps_per_shot") or params.get("total_steps")),
        {"warm_up_rate": 1e-5},
    ),
    (lambda params: params["method"] not in ("zeroshot", "linear_probe"), {"head": "none", "self_training": False}),
    (lambda params: params.get("head", "none") != "none", {"head_reads": "all"}),
    (lambda params: params.get("head") == "kernel", {"kernel_prior": 0.0, "kernel_shrinkage": 5.0}),
    (lambda params: _has_context(params) or params.get("tuning", "none") != "none", {"skip_classes": False}),
    (lambda params: "template" in params or "ensemble" in params, {"description_weight": 0.0}),
    (_has_context, {"context_padding": "x"}),
    (lambda params: "head" in params and params.get("fusion", "none") == "none", {"unseen_centring": 0.0}),
    (lambda params: params.get("class_position") == "end", {"name_words": "{}."}),
    (lambda params: "warm_up_rate" in params, {"keep_short_batch": False}),
    (lambda params: params.get("tuning") == "norms", {"outer_norms": True}),
    (lambda params: bool(params.get("gda_unseen")), {"gda_unseen_strength": "same"}),
]


def manifest(document: Document, presets: Callable[[], Iterable[Document]]) -> Document:
    """`presets` reads the search's baselines and confirmations, which show what the data and the backbone filled in."""
    if document["format_version"] == FORMAT_VERSION:
        return document
    identity, datasets = document["identity"], document["datasets"]
    is_first_edition = document.get("edition", 1) == 1
    settings = _SETTINGS_BEFORE_3 | {key: value for key, value in document["latest"].items() if key not in _RETIRED}
    settings |= _SETTINGS_BEFORE_2 if is_first_edition else {}
    # A backbone or an augmentation is a parameter where it is a list.
    varied = {key: identity[key] for key in ("backbone", "augment") if isinstance(identity[key], list)}
    parameters = varied | {key: value for key, value in identity.items() if key not in document["latest"]}
    spaces = document.get("spaces") or [{"parameters": parameters, "began": 0}]

    unvaried = document.get("unvaried", {})
    unsourced = [
        each for each in presets() if "params" in each and not (each.get("sources") or each.get("source") is not None)
    ]
    ran = _distinct(unvaried | _complete(each["params"]) for each in unsourced)
    defaults = [*map(_complete, document.get("defaults", []))] or [each for each in ran if _has_epochs(each)]
    has_presets = settings["sampler"] != "grid" and settings["select_on"] != "cross_validation"
    backbones = document.get("backbones") or {identity["backbone"]: document["backbone_fingerprint"]}
    draws = document["draws"]
    return {
        "search_id": document["search_id"],
        "begun_by": "0.0" if is_first_edition else "0.1.0",
        "name": "search",
        "settings": settings,
        "spaces": spaces,
        "code": identity["plugins"] or {},
        "is_code_whole": not identity["plugins"],
        "descriptions_digest": identity.get("descriptions"),
        "baselines": [*_zero_shot(ran, parameters), *(defaults if has_presets else [])],
        "defaults": defaults,
        "planned": document["planned"],
        "leaders": [*map(_complete, document.get("leaders", []))],
        "unvaried": unvaried,
        "datasets": datasets,
        "fingerprints": {} if datasets[1:] else {datasets[0]: draws},
        "joint_fingerprints": draws if datasets[1:] else {},
        "backbones": {settings["backbone"]: document["backbone_fingerprint"]} | backbones,
        "versions": document["versions"],
        "provenance": _provenance(document["provenance"]),
        "redrawn": _redrawn(draws, settings) if document.get("redrawn") is None else document["redrawn"],
        "round": document.get("round", 1),
    }


def run(document: Document, datasets: list[str]) -> Document:
    """A run gets no `basis`. Its manifest gets one for all such runs when the search is resumed."""
    if document["format_version"] == FORMAT_VERSION:
        return document
    kept = {key: value for key, value in document.items() if key not in ("outcome", "datasets", "source")}
    results = document["datasets"] or ({datasets[0]: document["outcome"]} if document["outcome"] else {})
    return kept | {
        "params": _complete(document["params"]),
        "results": {name: each | {"provenance": _provenance(each["provenance"])} for name, each in results.items()},
        "failure": _failure(document["error"]),
        "sources": [] if document["source"] is None else [("trial", document["source"])],
        "format_version": FORMAT_VERSION,
    }


def listing(document: Document) -> Document:
    return {"pixel_range": "each"} | document | {"format_version": FORMAT_VERSION}


def prompt(metadata: Document) -> Document:
    """Its checksum must have been verified, since that covers the metadata as it was stored."""
    if metadata["format_version"] == FORMAT_VERSION:
        return metadata
    fusion = metadata["params"].get("fusion", "none")
    unstated = {"clean_text": False, "pixel_range": "each", "deep_colour": False, "fourth_band": "alpha"}
    unstated["quick_jpeg"] = False
    return metadata | {
        "params": _complete(metadata["params"]),
        "parts": metadata.get("parts") or ({} if fusion == "none" else {"fusion": fusion}),
        "preprocess": unstated | metadata["preprocess"],
        "grouping": {"near_copies": False, "stratify": False, "literal": True},
    }


def may_have_been_meant(begun_by: str, stored: Document, today: Document, shipped: Collection[str]) -> bool:
    """Tell whether a command may have begun a search in an earlier format, under another default folder.

    `today` is all that it gives now, by key, and `shipped` has the keys that it leaves to shipped files.
    """
    is_of_protocol = bool(today["protocol"]) and today["select_on"] == "base_drift"
    today = today | {"select_on": "base_folds"} if is_of_protocol else today
    if begun_by == "0.1.0":
        then = (
            {key: each for key, each in values.items() if _is_left(key, stored, today, shipped)}
            for values in _SHIPPED_IN_2.values()
        )
        changes = [each for each in then if each.keys() & shipped] + [{}] * is_of_protocol
        return any(_is_as_in_2(stored, today | each | _SETTINGS_BEFORE_3) for each in changes)
    changed_since = {*shipped, *_SETTINGS_BEFORE_2, *_SETTINGS_BEFORE_3, *_RESHIPPED} - {"data", "shots", "seed"}
    return begun_by == "0.0" and all(
        stored.get(key) == value for key, value in today.items() if key not in changed_since
    )


def _is_left(key: str, stored: Document, today: Document, shipped: Collection[str]) -> bool:
    """Tell whether a command leaves a key to the shipped files, which may no longer have it."""
    return bool({key, key.partition(".")[0]} & {*shipped}) if key in today else key in stored


def _is_as_in_2(stored: Document, then: Document) -> bool:
    keys = (then.keys() | stored.keys()) - {"end_early", "average_seeds", "plugins"}
    return bool(stored.get("plugins")) == bool(then["plugins"]) and all(stored.get(k) == then.get(k) for k in keys)


def _complete(params: Document) -> Document:
    complete = dict(params)
    for applies, values in _PARAMETERS:
        if applies(complete):
            complete |= {name: value for name, value in values.items() if name not in complete}
    return complete


def _zero_shot(ran: list[Document], parameters: Document) -> list[Document]:
    """Return the baselines of the first backbone. The plain template always has one."""
    first = {key: parameters[key][0] for key in ("backbone", "augment") if key in parameters}
    plain = _complete(first | {"method": "zeroshot", "template": _PLAIN_TEMPLATE})
    templates = [each["template"] for each in ran if each["method"] == "zeroshot"]
    return _distinct(plain | {"template": template} for template in (*templates, _PLAIN_TEMPLATE))


def _redrawn(draws: Document, settings: Document) -> list[str]:
    """Format 1 has only the settings, and one fingerprint over both splits of each draw."""
    sizes = {"train": settings["shots"], "val": settings["val_shots"]}
    return [split for split, size in sizes.items() if size != "all" and len({*draws.values()}) > 1]


def _failure(error: str | None) -> str | None:
    if not error:
        return None
    if _TOO_COSTLY in error:
        return "too_costly"
    return "diverged" if error.startswith("Training diverged") else "broke_off"


def _provenance(provenance: Document) -> Document:
    return provenance | {"image_precision": provenance.get("precision")}


def _distinct(documents: Iterable[Document]) -> list[Document]:
    return [*{frozenset(each.items()): each for each in documents}.values()]
