"""An example of how to set each key, with whatever else that key needs."""

from collections.abc import Iterator
from itertools import combinations

from pretune.config.keys import PARAMETER_PREFIX, keyed
from pretune.config.settings import SETTINGS
from pretune.kinds import Flag, Kind, OneOf, Value, spell
from pretune.parts.core.registry import Registry

# For the keys whose declarations give no value worth showing. They are written as in a search file.
_VALUES = {
    "data": "eurosat",
    "backbone": "hf-hub:google/siglip-base-patch16-224",
    "columns.path": "file",
    "columns.label": "species",
    "columns.split": "subset",
    "columns.group": "patient",
    "group_level": "2",
    "test_images": "[cat/1.jpg, dog/7.jpg]",
    "base_classes": "[cat, dog]",
    "class_names": "{n01440764: tench}",
    "descriptions": "about.yaml",
    "test_shots": "50",
    "seeds": "[1, 2, 3]",
    "training_seed": "7",
    "pixel_range": "[0, 4095]",
    "plugins": "[my_encoder.py]",
    "enqueue": "[{lr: 0.002}]",
    "equal_budget": "encoder",
    "equal_time": "10m",
    "max_gflops": "40",
    "resources.cpu": "2",
    "resources.gpu": "0.25",
    "concurrency": "2",
    "time_limit": "2h",
    "storage": "s3://my-bucket/searches",
    "context_length": "8",
    "layers": "2",
    "dropout": "0.1",
    "depth": "9",
    "tuning_from": "7",
    "tuning_rate": "0.1",
    "steps_per_shot": "100",
    "total_steps": "1000",
    "blend_trained": "0.25",
    "blend_unseen": "0.5",
    "head_strength": "0.5",
    "tip_sharpness": "5.5",
    "regularizer_weight": "2",
    "template": "a sketch of a {}.",
    "description_weight": "0.3",
    "label_smoothing": "0.1",
}
_BUDGET = {"encoder": "[none, mlp]"}
# What a key needs beyond a parameter's own condition.
_BESIDE = {
    "descriptions": {"blend": "true"},
    "seeds": {"sampler": "grid"},
    "enqueue": {"lr": "[0.002, 0.02]"},
    "equal_budget": _BUDGET,
    "equal_time": _BUDGET | {"equal_budget": "encoder"},
    "description_weight": {"blend": "true", "descriptions": "about.yaml"},
}


def example_of(key: str, registry: Registry) -> dict[str, str]:
    """Return some keys' values as they are typed, with this key's last."""
    name = key.removeprefix(PARAMETER_PREFIX)
    declared = SETTINGS.get(key) or registry.parameters[name]
    others = (each for each in _choices(declared.kind) if each != declared.default)
    value = _VALUES.get(key) or spell(next(others, declared.default))
    beside = _BESIDE.get(key) or ({} if key in SETTINGS else keyed(_switches_for(name, registry)))
    return beside | {key: value}


def _switches_for(name: str, registry: Registry) -> dict[str, str]:
    """Return the fewest choices under which a parameter applies, or none if three are too few."""

    def read_by(name: str) -> Iterator[str]:
        for each in registry.parameters[name].when.reads:
            yield each
            yield from read_by(each)

    switches = sorted(dict.fromkeys(read_by(name)), key=lambda each: each == "method")
    choices = [(each, value) for each in switches for value in _choices(registry.parameters[each].kind)]
    for count in range(4):
        for given in map(dict, combinations(choices, count)):
            if name in registry.configure(given):
                return {key: spell(value) for key, value in given.items()}
    return {}


def _choices(kind: Kind) -> list[Value]:
    if isinstance(kind, OneOf):
        return [*kind.names]
    return [True, False] if isinstance(kind, Flag) else []
