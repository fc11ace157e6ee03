"""The benchmarks and the published tables, from their catalogues."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from pretune.cli.reference.markdown import code, docstring, table
from pretune.data import benchmarks as catalogue
from pretune.data.benchmarks import BENCHMARKS, Benchmark, download
from pretune.published import tables
from pretune.published.tables import AVERAGE, TABLES, PublishedTable


def benchmarks() -> Iterator[str]:
    yield docstring(catalogue)
    headings = ["Name", "Images", "Classes from", "Train / val / test", "Template", "`--download` fetches"]
    yield table(headings, map(_benchmark_row, BENCHMARKS.values()))
    yield docstring(download)
    yield "You must get these images yourself:"
    yield "\n".join(f"- `{name}` needs {each.by_hand}." for name, each in BENCHMARKS.items() if each.by_hand)


def published_tables() -> Iterator[str]:
    yield docstring(tables)
    rows = (
        [code(name), each.title, each.source, _figures(each), " ".join(each.remarks)] for name, each in TABLES.items()
    )
    yield table(["Table", "What it compares", "Source", "Published figures", "Remarks"], rows)
    for name, each in TABLES.items():
        if each.targets:
            yield f"`{name}` scores on {', '.join(map(code, each.targets))}."


def _benchmark_row(benchmark: Benchmark) -> list[str]:
    files = {"the images": benchmark.archive, "the split file": benchmark.split_download}
    return [
        code(benchmark.name),
        code(str(PurePosixPath(benchmark.folder, benchmark.images))),
        code(benchmark.listing),
        " / ".join(f"{size:,}" for size in benchmark.sizes),
        code(benchmark.template),
        " and ".join(what for what, file in files.items() if file).capitalize() or "Nothing",
    ]


def _figures(published: PublishedTable) -> str:
    names = [name for name in published.figures if name != AVERAGE]
    if AVERAGE in published.figures:
        return "For each data set, and the average" if names else "For the average"
    return f"For {', '.join(map(code, names))}" if names else "None"
