"""Every parameter in one list, and the published methods as presets of them."""

from collections.abc import Mapping

from pretune.kinds import OneOf, Value
from pretune.prompts import context, depth, encoders, fusions, optimizer, regularizers
from pretune.prompts.parameter import ALWAYS, Parameter, Params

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

_METHOD = Parameter("method", OneOf(PRESETS), "The preset that supplies the other defaults.", "pre", ALWAYS)

PARAMETERS = {
    parameter.name: parameter
    for parameter in (
        _METHOD,
        *context.PARAMETERS,
        *encoders.PARAMETERS,
        *fusions.PARAMETERS,
        *depth.PARAMETERS,
        *optimizer.PARAMETERS,
        *regularizers.PARAMETERS,
    )
}


def default_for(parameter: Parameter, earlier: Params) -> Value | None:
    """Return the value of a parameter that the user left alone, given those declared before it."""
    default = parameter.default(earlier) if callable(parameter.default) else parameter.default
    return PRESETS.get(earlier.get("method", ""), {}).get(parameter.name, default)


def configure(given: Mapping[str, Value]) -> Params:
    """Complete some values with their method's preset, and leave out those that do not apply."""
    params: Params = {}
    for name, parameter in PARAMETERS.items():
        if parameter.needs.holds(params):
            params[name] = given[name] if name in given else default_for(parameter, params)
    return params
