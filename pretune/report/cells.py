"""Values as they appear in tables."""

from collections.abc import Iterable

from pretune.options import Value, spell
from pretune.prompts.parameter import Params
from pretune.training.scores import Score


def percent(accuracy: float | None) -> str:
    return "-" if accuracy is None else f"{accuracy:.1f}"


def score_text(score: Score) -> str:
    return f"Base {percent(score.base)}, New {percent(score.new)}, H {percent(score.h)}"


def all_class_text(accuracy: float | None, balanced: float | None) -> str:
    return f"accuracy {percent(accuracy)}, balanced accuracy {percent(balanced)}"


def settings_text(params: Params, names: Iterable[str]) -> str:
    """Return the named parameters that apply, briefly. Zero-shot is known by its template."""
    if params["method"] == "zeroshot":
        return f"'{params['template']}'"
    return " ".join(f"{name}={_brief(params[name])}" for name in names if name in params)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def _brief(value: Value) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"'{value}'" if isinstance(value, str) and " " in value else spell(value)
