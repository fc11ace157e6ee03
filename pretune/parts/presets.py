"""The published methods, as presets of the parts' parameters."""

from pretune.kinds import OneOf
from pretune.parts.core.parameter import Parameter, Params

_IVLP = {"depth": 9, "vision": "independent", "lr": 0.0025, "epochs": 20, "batch_size": 4}
_MAPLE = {"context_length": 2, "depth": 9, "vision": "coupled", "lr": 0.0035, "epochs": 5, "batch_size": 4}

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
}

METHOD = Parameter("pre", "The preset that supplies the other defaults.", kind=OneOf(PRESETS))
