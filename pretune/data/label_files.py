"""The names of files that may hold labels, and of the folders that such files are kept in."""

import re
from contextlib import suppress
from pathlib import Path

JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".csv", ".tsv", *JSON_LINES)
DOCUMENTS = (".json", ".xml", ".manifest", ".labels", ".lst")
"""Like `.txt`, these are read if they hold a table, though they often hold something else."""
SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_OF_ARRAYS = (".parquet", ".arrow", ".feather", ".mat", ".npy", ".npz", ".pkl", ".h5", ".rds", ".rdata", ".tfrecord")
_OTHERS = (".db", ".ddb", ".sqlite", ".yaml", ".yml", ".names", ".tab", ".dat", ".csv.gz", ".csv.zip", ".json.gz")
_ENDINGS = (*TABLES, ".txt", *DOCUMENTS, *SPREADSHEETS, *_OF_ARRAYS, *_OTHERS)
_PROSE = re.compile(r"(?i)(read_?me|licen[sc]e|copying|copyright|citation|changelog|notice|requirements)(?![a-z])|~\$")
_LONGEST_HEADER = 10_000
_FOLDERS = re.compile(r"(?i)(annotation|label|list|split|table|csv|manifest)s?|meta(data)?|ground.?truth")


def is_label_file(name: str) -> bool:
    return name.lower().endswith(_ENDINGS) and not _PROSE.match(name)


def holds_label_files(folder: str) -> bool:
    return bool(_FOLDERS.fullmatch(folder))


def is_of_a_report(file: Path) -> bool:
    """A report's table of suspected labels lists paths and labels, which the user may have mended since."""
    with suppress(OSError), file.open("rb") as opened:
        return opened.readline(_LONGEST_HEADER).rstrip().endswith(b",select_on")
    return False
