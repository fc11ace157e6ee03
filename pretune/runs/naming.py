"""What runs and configurations are called, on the terminal, in MLflow and in reports."""

from collections.abc import Iterable

from pretune.kinds import Value, spell
from pretune.parts.core.parameter import Params
from pretune.runs.records import Record

OWN_TEMPLATE = "each data set's own"


def subject(record: Record) -> str:
    """Name the configuration that this is a run of."""
    if record.role == "probe":
        return "linear probe"
    if record.role == "trial" or record.source is not None:
        return f"trial {record.number if record.role == 'trial' else record.source}"
    if record.params["method"] == "zeroshot":
        return f"zero-shot {settings_text(record.params, ())}"
    return str(record.params["method"]) + ("" if record.role == "train" else " defaults")


def arm_name(parameter: str, value: Value) -> str:
    """Name one of the values that get an equal budget, as a row of a table."""
    return spell(value) if parameter == "method" else f"{parameter}={brief(value)}"


def label(record: Record) -> str:
    """Name a run briefly. Its settings say more."""
    if record.role in ("confirmation", "probe"):
        return f"{subject(record)}, seed {record.seed}"
    if record.role == "refit":
        return f"refit of {subject(record)}"
    return "zero-shot" if record.role != "trial" and record.params["method"] == "zeroshot" else subject(record)


def settings_text(params: Params, names: Iterable[str]) -> str:
    """Return the named parameters that apply, briefly. Zero-shot is known by its template."""
    if params["method"] == "zeroshot":
        template = f"'{params['template']}'" if params["template"] else f"({OWN_TEMPLATE} template)"
        others = (f"{name}={brief(params[name])}" for name in ("description_weight", "backbone") if params.get(name))
        return " ".join([template, *others])
    return " ".join(f"{name}={brief(params[name])}" for name in names if params.get(name) is not None)


def brief(value: Value) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"'{value}'" if isinstance(value, str) and " " in value else spell(value)
