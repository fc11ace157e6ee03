"""From a search to the page and the tables beside it. The search is only read, so it may be running."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.observer import Observer
from pretune.report import wording
from pretune.report.arms import arms_text
from pretune.report.formats import as_csv, as_latex, as_markdown
from pretune.report.page import overview
from pretune.report.page.blocks import Section, TableName
from pretune.report.page.classifier import classes_section, confusion_section, learning_section, reliability_section
from pretune.report.page.cost import cost_section
from pretune.report.page.course import curves_section, progress_section
from pretune.report.page.destination import PAGE_FILE, report_receipt, table_files
from pretune.report.page.gains import against_zero_shot, gains_section
from pretune.report.page.mistakes import mistake_sections
from pretune.report.page.parameters import parameters_section
from pretune.report.page.ranking import leaderboard_section, pareto_section
from pretune.report.page.thumbnails import thumbnails_section
from pretune.report.page.verdict import paper_sections, verdict_section
from pretune.report.page.widths import LONG_TEXT, needed_width
from pretune.report.page.words import words_section
from pretune.report.reruns import Reruns
from pretune.report.sheets import Sheet, cell_text
from pretune.report.tables import printable
from pretune.version import __version__


def write_report(
    search: Search, out: Path | None, observer: Observer, data: Sequence[str] = (), backbone: str | None = None
) -> list[Path]:
    """Return the files, the page first. `data` and `backbone` say where those are now, if they have moved."""
    sources, out = search.settings.sources, out or search.folder.path / "report"
    if data and len(data) != len(sources):
        raise InputError(
            f"--data was given {len(data)} times, but this search has {len(sources)} data sets. "
            f"Give it once for each, in this order: {', '.join(sources)}."
        )
    places = dict(zip(search.manifest.datasets, data or sources, strict=False))
    receipt = report_receipt(out, [*sources, *data])
    receipt.check_files([PAGE_FILE, *(name for table in _usual_tables(search) for name in table_files(table))])
    if search.settings.validation.makes_classifier:
        middle = _classifier_sections(search, places, observer)
    else:
        middle = _search_sections(search, places, backbone, observer)
    last = [*overview.version_sections(search), overview.settings_section(search)]
    sections = [verdict_section(search), *paper_sections(search), *middle, *last]
    texts = {PAGE_FILE: _page(search, sections)} | _tables(search, sections)
    try:
        receipt.replace_files({name: text.encode() for name, text in texts.items()})
    except OSError as error:
        raise InputError(f"Cannot write to the folder {out}: {error.strerror}. Use another --out.") from error
    return [out / name for name in texts]


def _usual_tables(search: Search) -> list[TableName]:
    """Return those that are checked before the work. Which others there are shows only before the first is written."""
    if not search.winner:
        return []
    if search.settings.validation.makes_classifier:
        return ["standings", "leaderboard", "confusions", "classes", "reliability", "suspected-labels"]
    return ["standings", "leaderboard", "nearest-words", "class-gains"]


def _search_sections(search: Search, places: dict[str, str], backbone: str | None, observer: Observer) -> list[Section]:
    pair = against_zero_shot(search)
    return [
        leaderboard_section(search),
        *([] if search.on_all_classes else [pareto_section(search)]),
        progress_section(search),
        cost_section(search),
        curves_section(search),
        parameters_section(search),
        words_section(search, backbone, observer),
        gains_section(pair),
        thumbnails_section(pair, places, search.settings.reading, observer),
    ]


def _classifier_sections(search: Search, places: dict[str, str], observer: Observer) -> list[Section]:
    by_data = {
        name: [
            confusion_section(review),
            classes_section(review),
            reliability_section(review),
            learning_section(search, name),
            *mistake_sections(review, name, places[name], search.settings.reading, observer),
        ]
        for name, review in search.reviews.items()
    }
    alike = zip(*by_data.values(), strict=True)
    joined = [Section.joined(dict(zip(by_data, each, strict=True))) for each in alike]
    is_cost_at_stake = search.settings.max_gflops or "backbone" in search.space.searched
    return [*joined, leaderboard_section(search), *([cost_section(search)] if is_cost_at_stake else [])]


def _notes(search: Search) -> list[str]:
    """Return what a reader of any one table must know."""
    notes = wording.stamp(search)
    if search.settings.equal_budget:
        notes.append(arms_text(search))
    if notice := overview.unfinished(search):
        notes.append(notice)
    return [*notes, *Reruns(search).findings()]


def _tables(search: Search, sections: list[Section]) -> dict[str, str]:
    notes, texts = _notes(search), {}
    for section in sections:
        for name, sheet in section.files.items():
            stamped = Sheet([*sheet.headings, "select_on"], [[*row, search.settings.select_on] for row in sheet.rows])
            texts[f"{name}.csv"] = as_csv(stamped)
            texts[f"{name}.md"] = as_markdown(sheet, notes)
            texts[f"{name}.tex"] = as_latex(sheet, notes)
    return texts


def _page(search: Search, sections: list[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pretune.report.page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # File names that are not UTF-8 hold characters that no page can.
        finalize=lambda value: printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
    )
    environment.filters |= {
        "cell": cell_text,
        "base64": lambda content: b64encode(content).decode(),
        "needed_width": needed_width,
        "kind": lambda block: type(block).__name__,
    }
    return environment.get_template("report.html").render(
        title=search.name,
        facts=overview.facts(search),
        sections=sections,
        version=__version__,
        long_text=LONG_TEXT,
        glossary=overview.glossary(search),
    )
