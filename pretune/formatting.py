"""Values as they appear in tables."""

from pretune.results import Score, exact

UNTRAINED = "* The prompt was never trained on this class."
SCORE_HEADINGS = {
    "h": "H",
    "base": "Base",
    "new": "New",
    "all": "All",
    "balanced": "balanced",
    "penalised": "penalised",
}
SCORE_NAMES = SCORE_HEADINGS | {"balanced": "balanced accuracy", "penalised": "Base less its penalty"}


def marked(name: str, trained: bool | None) -> str:
    return f"{name} *" if trained is False else name


def percent(accuracy: float | None) -> str:
    return "-" if accuracy is None else f"{exact(accuracy):.1f}"


def score_text(score: Score) -> str:
    halves = f"Base {percent(score.base)}, New {percent(score.new)}, H {percent(score.h)}"
    return halves if score.all is None else f"{halves}, All {percent(score.all)}"


def all_class_text(accuracy: float | None, balanced: float | None) -> str:
    return f"accuracy {percent(accuracy)}, balanced accuracy {percent(balanced)}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def signed_text(points: float) -> str:
    return f"{round(exact(points), 1) + 0.0:+.1f}"
