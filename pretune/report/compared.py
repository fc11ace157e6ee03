"""A comparison of two searches or prompts, on the terminal."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.text import Text

from pretune.report.cells import SCORE_HEADINGS, SCORE_NAMES, percent
from pretune.report.tables import printable, table

if TYPE_CHECKING:
    from pretune.comparing.driver import HeadToHead, Side
    from pretune.decision.comparison import Comparison


def comparison_summary(result: "HeadToHead", first: str, second: str) -> Iterator[RenderableType]:
    """The sides go by the names that were typed."""
    yield _lines([_introduction("A", first, result.a), _introduction("B", second, result.b), ""])
    metric = SCORE_HEADINGS[result.metric]
    rows = [_row(SCORE_HEADINGS[name], each) for name, each in result.scores.items()]
    rows += [_row(f"{metric} on {name}", each) for name, each in result.datasets.items()]
    yield table(["Test score", ">A", ">B", ">A - B", ">95% interval"], rows)
    yield _lines(["", *_findings(result), *result.remarks])


def _introduction(letter: str, typed: str, side: "Side") -> str:
    return f"{letter}: {typed} ({side.name})" if side.name else f"{letter}: {typed}"


def _findings(result: "HeadToHead") -> Iterator[str]:
    decisive, seeds = result.scores[result.metric], len(result.a.seeds)
    metric = SCORE_NAMES[result.metric]
    if decisive.within_noise:
        yield f"The difference in {metric} is within noise."
    else:
        leader = "A" if decisive.difference > 0 else "B"
        yield (
            f"{leader} is better in {metric}." if seeds > 1 else f"{leader}'s prompt is ahead in {metric}, on one seed."
        )
    if seeds > 1:
        yield (
            f"The intervals cover {seeds} seeds of each and {result.images:,} common test images. They compare these "
            "two configurations, and searching again could choose others."
        )
    else:
        yield (
            f"The intervals cover the {result.images:,} common test images alone. They compare these two prompts, "
            "and other seeds could give another result."
        )


def _row(name: str, each: "Comparison") -> list[str]:
    return [name, percent(each.a), percent(each.b), f"{each.difference:+.1f}", f"{each.low:+.1f} to {each.high:+.1f}"]


def _lines(lines: list[str]) -> Text:
    return Text("\n".join(map(printable, lines)))
