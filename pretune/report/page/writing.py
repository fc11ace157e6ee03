"""From a search to the page and its tables, in the report's folder and in MLflow.

The search is only read, so it may be running. The user's images leave the folder only if they ask.
"""

import re
from base64 import b64encode
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import jinja2
from markupsafe import Markup

from pretune.decision import wording
from pretune.decision.search import Search
from pretune.decision.table import Table
from pretune.errors import InputError, cause_of
from pretune.observer import Observer
from pretune.ownership import Receipt
from pretune.report.evidence import Reruns, arms_text
from pretune.report.figures import as_pdf, plots_of
from pretune.report.page import verdict
from pretune.report.page.blocks import LONG_TEXT, Section, TableName, needed_width
from pretune.report.page.classifier import (
    classes_section,
    confusion_section,
    learning_section,
    mistake_sections,
    reliability_section,
)
from pretune.report.page.course import cost_section, curves_section, progress_section
from pretune.report.page.gains import against_zero_shot, gains_section, thumbnails_section
from pretune.report.page.originals import words_section
from pretune.report.page.paper import paper_sections
from pretune.report.page.parameters import parameters_section
from pretune.report.page.ranking import leaderboard_section, pareto_section
from pretune.report.page.verdict import verdict_section
from pretune.report.sheets import Sheet, as_csv, as_latex, as_markdown, cell_text, printable
from pretune.store.run import label
from pretune.tracking.parent import find_parent
from pretune.tracking.store import (
    DATABASE_FILE,
    EXPERIMENT,
    artifact_root,
    connect,
    database_file,
    folder_uri,
    is_own,
    without_password,
)
from pretune.version import __version__

PAGE_FILE = "report.html"

_FOOTER = b"<footer>Made by pretune "
_TABLES = re.compile(rb"<span>([a-z, -]+) \(\.csv, \.md, \.tex\)</span>")
_BEGINNINGS = {"csv": rb"[^\n]*,select_on\n", "md": rb"\| ", "tex": rb"% Needs \\usepackage\{booktabs\}"}

# The template puts these marks around each gallery. No user's text can imitate them, since it is escaped.
_GALLERY = re.compile(r"<!-- images -->.*?<!-- end of images -->", re.DOTALL)
_LEFT_OUT = '<p class="quiet">The images are left out of this copy. <code>--upload-images</code> includes them.</p>'


def report_receipt(out: Path, sources: Iterable[str]) -> Receipt:
    """A table of an earlier report may have become the search's data."""
    return Receipt("report", out, [*map(Path, sources)], _named_by_the_page)


def table_files(table: str) -> list[str]:
    return [f"{table}.{ending}" for ending in _BEGINNINGS]


def _named_by_the_page(out: Path) -> list[Path]:
    """Recognise a report that has no receipt. Its page names its tables."""
    page = out / PAGE_FILE
    html = page.read_bytes() if page.is_file() else b""
    if _FOOTER not in html:
        return []
    tables = [table for listed in _TABLES.findall(html) for table in listed.decode().split(", ")]
    files = [out / name for table in tables for name in table_files(table)]
    return [page, *filter(_looks_like_a_table, files)]


def _looks_like_a_table(file: Path) -> bool:
    beginning = _BEGINNINGS[file.suffix.removeprefix(".")]
    return file.is_file() and bool(re.match(beginning, file.read_bytes()))


def log_report(
    search: Search,
    files: list[Path],
    tracking_uri: str | None,
    observer: Observer,
    *,
    upload_images: bool = False,
) -> str | None:
    """Return the run's id. The files are already written, so whatever goes wrong is only noted."""
    try:
        return _log(search, files, tracking_uri, observer, upload_images)
    except Exception as error:  # MLflow passes on whatever its drivers raise
        observer.note(f"The report was not logged to MLflow. {without_password(cause_of(error))}.")
        return None


def _log(search: Search, files: list[Path], tracking_uri: str | None, observer: Observer, upload_images: bool) -> str:
    folder = search.folder.path.resolve()
    uri, remedy = tracking_uri or folder_uri(folder), "Give the --tracking-uri that the search ran with, if any"
    # Connecting would create the database, or add an experiment to another's.
    if (database := database_file(uri)) and not database.is_file():
        raise InputError(f"There is no {database}. {remedy}")
    if not tracking_uri and not is_own(folder / DATABASE_FILE, EXPERIMENT):
        raise InputError(f"{database} is damaged, or is not pretune's. {remedy}")
    observer.stage("Opening MLflow")
    store = connect(uri, search.settings.experiment if tracking_uri else None)
    if not (parent := find_parent(store, search.manifest)):
        raise InputError(f"{store.uri} has no run of this search. {remedy}")
    run_id: str = parent.info.run_id
    with_images = upload_images or _stays_in(folder, database, parent.info.artifact_uri)
    for file in files:
        if file.name == PAGE_FILE and not with_images:
            page = _without_images(file.read_text("utf-8"), observer)
            store.client.log_text(run_id, page, f"report/{PAGE_FILE}")
        elif with_images or file.name not in table_files("suspected-labels"):  # which names the images
            store.client.log_artifact(run_id, str(file), "report")
    return run_id


def _stays_in(folder: Path, database: Path | None, artifact_uri: str) -> bool:
    """Tell whether the store is the folder's own, and keeps the run's artifacts there too."""
    if database is None or database.resolve() != folder / DATABASE_FILE:
        return False
    return artifact_uri.startswith(f"{artifact_root(database)}/")


def _without_images(page: str, observer: Observer) -> str:
    page, galleries = _GALLERY.subn(_LEFT_OUT, page)
    if galleries:
        observer.note(
            "MLflow gets the report without your images and their names. To send those too, add --upload-images."
        )
    return page


def write_report(
    search: Search,
    out: Path | None,
    observer: Observer,
    data: Sequence[str] = (),
    backbone: str | None = None,
    row: str | None = None,
) -> list[Path]:
    """Return the files, the page first. `data` and `backbone` say where those are now, if they have moved.

    The `row` is the one that is compared with each other one.
    """
    sources, out = search.settings.sources, out or search.folder.path / "report"
    if data and len(data) != len(sources):
        raise InputError(
            f"--data was given {len(data)} times, but this search has {len(sources)} data sets. "
            f"Give it once for each, in this order: {', '.join(sources)}."
        )
    places = dict(zip(search.manifest.datasets, data or sources, strict=False))
    receipt = report_receipt(out, [*sources, *data])
    table = Table.of(search)
    of_a_paper, plots = [*paper_sections(table, row)], plots_of(table)
    tables = [*_usual_tables(search), *(name for section in of_a_paper for name in section.files)]
    receipt.check_files([PAGE_FILE, *plots, *(name for each in tables for name in table_files(each))])
    if search.settings.rows:
        middle = []
    elif search.settings.validation.makes_classifier:
        middle = _classifier_sections(search, places, observer)
    else:
        middle = _search_sections(search, places, backbone, observer)
    shown = [section for section in of_a_paper if section.layout != "folded"]
    folded = [section for section in of_a_paper if section.layout == "folded"]
    sections = [
        verdict_section(search),
        *shown,
        *middle,
        *verdict.version_sections(search),
        *folded,
        verdict.settings_section(search),
    ]
    texts = {PAGE_FILE: _page(search, sections)} | _tables(search, sections)
    files = {name: text.encode() for name, text in texts.items()} | {
        name: as_pdf(plot, table) for name, plot in plots.items()
    }
    try:
        receipt.replace_files(files)
    except OSError as error:
        raise InputError(f"Cannot write to the folder {out}: {error.strerror}. Use another --out.") from error
    return [out / name for name in files]


def _usual_tables(search: Search) -> list[TableName]:
    """Return those that are checked before the work. Which others there are shows only before the first is written."""
    if not search.winner:
        return []
    if search.settings.validation.makes_classifier:
        return ["standings", "leaderboard", "confusions", "classes", "reliability", "suspected-labels"]
    return ["standings", "leaderboard", "nearest-words", "class-gains"]


def _search_sections(search: Search, places: dict[str, str], backbone: str | None, observer: Observer) -> list[Section]:
    of_trials = _of_trials(
        search,
        leaderboard_section(search),
        *([] if search.on_all_classes else [pareto_section(search)]),
        progress_section(search),
        cost_section(search),
        curves_section(search),
        parameters_section(search),
    )
    if not search.winner:  # and the verdict says why
        return of_trials
    pair = against_zero_shot(search)
    return [
        *of_trials,
        words_section(search, backbone, observer),
        gains_section(pair),
        thumbnails_section(pair, places, search.settings.reading, observer),
    ]


def _of_trials(search: Search, *sections: Section) -> list[Section]:
    runs = wording.own_runs(search)
    return [replace(each, runs=runs, note=runs) for each in sections]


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
    by = search.answered_by
    runs = f"Answers of {label(by)}, in cross-validation and on any test images." if by else ""
    joined = [Section.joined(dict(zip(by_data, each, strict=True))) for each in alike]
    is_cost_at_stake = search.settings.max_gflops or "backbone" in search.space.searched
    return [
        *(replace(section, runs=section.runs or runs) for section in joined),
        *_of_trials(search, leaderboard_section(search), *([cost_section(search)] if is_cost_at_stake else [])),
    ]


def _notes(search: Search) -> list[str]:
    """Return what a reader of any one table must know."""
    notes = wording.stamp(search)
    if search.settings.equal_budget:
        notes.append(arms_text(search))
    if notice := verdict.unfinished(search):
        notes.append(notice)
    return [*notes, *Reruns(search).findings()]


def _tables(search: Search, sections: list[Section]) -> dict[str, str]:
    notes, texts = _notes(search), {}
    for section in sections:
        for name, sheet in section.files.items():
            stamped = Sheet(
                [*sheet.flat().headings, "select_on"], [[*row, search.settings.select_on] for row in sheet.rows]
            )
            own = [*filter(None, [section.note]), *notes]
            texts[f"{name}.csv"] = as_csv(stamped)
            texts[f"{name}.md"] = as_markdown(sheet, own)
            texts[f"{name}.tex"] = as_latex(sheet, own)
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
        facts=verdict.facts(search),
        sections=sections,
        version=__version__,
        long_text=LONG_TEXT,
        glossary=verdict.glossary(search),
    )
