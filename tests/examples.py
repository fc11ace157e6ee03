"""Configurations that follow from the parts' declarations, so that a new part meets the contract tests unasked."""

from collections import defaultdict

from pretune.kinds import Flag, Integer, OneOf, Real
from pretune.parts.core.registry import BUILT_IN

# Each makes some parameter apply that does not by default.
_ENABLING = [{}, {"layers": 2}, {"ensemble": False}, {"gda_unseen": True}, {"method": "zeroshot"}]
# What else a part needs before it can act on a tiny model.
_SETTING = {"tcp": {"tcp_layer": 2}, "description_weight": {"regularizer": "anchor"}}
_SETTING |= {"schedule": {"batch_size": 2}, "self_training": {"unlabelled_weight": 0.5}}
_SETTING |= {
    "mmrl": {"tuning_from": 2},
    "mmrlpp": {"tuning_from": 2},
    "layers": {"tuning_from": 2},
    "prototypes": {"prototype_steps": 3},
}
# Three classes are too few to skip any, and the kernel head gives a random model's text no weight.
# The last two act only beside certain other values.
_TESTED_APART = ("skip_classes", "kernel_text", "context_padding", "keep_short_batch")
# For parameters that are text, or whose neighbouring values do too little.
_OTHER_VALUES = {
    "context_length": [8, 2],
    "init": ["random", "an image of the"],
    "name_words": ["{} texture."],
    "template": ["{} texture."],
    "weight_decay": [0.1],
    "batch_size": [4],
    "epochs": [4],
    "average": [True],
    "head_strength": [0.35],
    "temporal_spread": [3.0],
    "steps_per_shot": [2],
}


def other_values(name, value):
    """Return values of a parameter that must each give another result than this one does."""
    if name in _OTHER_VALUES:
        return _OTHER_VALUES[name]
    match BUILT_IN.parameters[name].kind:
        case Flag():
            return [not value]
        case OneOf(names):
            return [each for each in names if each != value]
        case Integer():
            return [value + 1]
        case Real():
            return [0.3]


def switched_on(part):
    """Return what turns a part on, which is nothing for one that is on in all training."""
    if part.family:
        return _SETTING.get(part.name, {}) | {part.family: part.name}
    switch = {part.name: other_values(part.name, False)[0]} if part.name in part.parameters else {}
    return _SETTING.get(part.name, {}) | switch


def changes():
    """Return configurations, each with changes to it. Between them they change each parameter of each part."""
    found = defaultdict(list)
    for part in BUILT_IN.parts:
        for name in [
            each for each in part.parameters if each != part.family and not {part.name, each} & {*_TESTED_APART}
        ]:
            start = {key: value for key, value in switched_on(part).items() if (key, name) != (part.name, part.name)}
            given = next(start | more for more in _ENABLING if name in BUILT_IN.configure(start | more))
            found[*given.items()] += [{name: value} for value in other_values(name, BUILT_IN.configure(given)[name])]
    return [(dict(given), changed) for given, changed in found.items()]
