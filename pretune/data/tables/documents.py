"""From a JSON or XML document to a record for each image, by the document's shape and whichever tool wrote it."""

import io
import json
from collections import defaultdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from pretune.data.files import is_image
from pretune.data.label_files import JSON_LINES
from pretune.data.split_names import SPLIT_NAMES
from pretune.data.tables.headings import names_path_and_label
from pretune.data.whole_numbers import whole
from pretune.errors import InputError, cause_of

_CLASS_LISTS = ("classes", "class_names", "categories", "names")
_KEY = "file_id"

Record = dict[str, Any]


def json_records(file: Path, text: str) -> list[tuple[int, Record]]:
    """Each comes with its line, or with its number if it has no line of its own."""
    line = 0
    try:
        if not has_lines(file, text):
            return _checked(file, [*enumerate(_records_in(json.loads(text)), 1)])
        records = []
        for line, written in enumerate(io.StringIO(text, newline=None), 1):
            records += [(line, json.loads(written))] if written.strip() else []
    except (json.JSONDecodeError, RecursionError) as error:
        where = f"line {line} is no JSON record ({getattr(error, 'msg', error)})" if line else cause_of(error)
        raise InputError(f"{file} cannot be read: {where}. Mend it, or save the table as CSV.") from error
    return _checked(file, records)


def xml_records(file: Path, text: str) -> list[tuple[int, Record]]:
    try:
        document = _as_json(ElementTree.fromstring(text))
    except (ElementTree.ParseError, RecursionError) as error:
        raise InputError(f"{file} cannot be read: {cause_of(error)}. Mend it, or save the table as CSV.") from error
    return _checked(file, [*enumerate(_records_in(document), 1)])


def has_lines(file: Path, text: str) -> bool:
    if text.lstrip().startswith("["):
        return False
    first, _, rest = text.strip().replace("\r", "\n").partition("\n")
    return file.suffix.lower() in JSON_LINES or (first.rstrip().endswith("}") and rest.lstrip().startswith("{"))


def _checked(file: Path, records: list[tuple[int, Any]]) -> list[tuple[int, Record]]:
    if not records or not all(isinstance(record, dict) for _, record in records):
        raise InputError(f'{file} must hold a record for each image, such as {{"path": "cats/1.jpg", "label": "cat"}}.')
    return records


def _as_json(element: ElementTree.Element) -> Any:
    if not (element.attrib or len(element)):
        return (element.text or "").strip()
    inner = defaultdict[str, list[Any]](list)
    for child in element:
        inner[child.tag].append(_as_json(child))
    text = {"value": element.text.strip()} if element.text and element.text.strip() else {}
    return element.attrib | text | {tag: each if each[1:] else each[0] for tag, each in inner.items()}


def _records_in(document: Any) -> list[Any]:
    if isinstance(document, list):
        return [_of_pair(each) for each in document]
    if not isinstance(document, dict) or not document:
        return []
    for shape in (_of_joined_lists, _of_columns, _of_splits, _of_map):
        if records := shape(document):
            return records
    # It wraps the records, beside a version or the like.
    parts = [part for part in document.values() if _holds_rows(part)]
    records = max(map(_records_in, parts), key=len, default=[])
    names = _class_names(document)
    return [_with_name(record, names) for record in records] if names else records


def _of_pair(row: Any) -> Any:
    return {"path": row[0], "label": row[1]} if isinstance(row, list) and len(row) == 2 else row


def _of_joined_lists(document: Record) -> list[Record]:
    """COCO lists the images, what is on them and the classes apart."""
    images, annotations = document.get("images", []), document.get("annotations", [])
    if not (_are_records(images) and _are_records(annotations)):
        return []
    names, labels = _class_names(document), defaultdict[str, list[str]](list)
    for annotation in annotations:
        category = str(annotation.get("category_id", ""))
        labels[str(annotation.get("image_id"))].append(names.get(category, category))
    return [image | {"annotations": {"category": labels[str(image.get("id"))]}} for image in images]


def _of_columns(document: Record) -> list[Record]:
    """pandas and R write a table column by column, or as headings and rows."""
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        rows = [row for row in document["data"] if isinstance(row, list)]
        return [dict(zip(map(str, document["columns"]), row, strict=False)) for row in rows]
    columns = [[*each.values()] if isinstance(each, dict) else each for each in document.values()]
    if not all(isinstance(each, list) and each for each in columns) or len({*map(len, columns)}) > 1:
        return []
    of_images = [each for each in columns if is_image(str(each[0]))]
    if not (names_path_and_label([*document]) or 0 < len(of_images) < len(columns)):
        return []
    return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]


def _of_splits(document: Record) -> list[Record]:
    """A list of paths under `train` alone is a class."""
    parts = {key: _records_in(part) for key, part in document.items() if key.lower() in SPLIT_NAMES}
    names = _class_names(document)
    return [
        _with_name({"split": split} | record, names)
        for split, records in parts.items()
        for record in records
        if isinstance(record, dict)
    ]


def _of_map(document: Record) -> list[Record]:
    """Each key is an image, with its label or its record, or each key is a class, with its images."""
    values = [*document.values()]
    if all(isinstance(value, dict) for value in values):
        is_uniform = values[1:] and set.intersection(*({*value} for value in values))
        is_keyed = is_uniform or all(map(is_image, document))
        return [{_KEY: key} | value for key, value in document.items()] if is_keyed else []
    lists = [value for value in values if isinstance(value, list)]
    if not any(map(is_image, document)):
        if any(map(_holds_rows, values)):
            return []
        if len(lists) == len(values) and any(each[1:] for each in lists):
            return [{_KEY: path, "value": {"label": key}} for key, paths in document.items() for path in paths]
    return [{_KEY: key, "value": {"label": value}} for key, value in document.items()]


def _class_names(document: Record) -> dict[str, str]:
    """Return what the numbers stand for, if a list beside the records says so."""
    listed: list[Any] = next((document[key] for key in _CLASS_LISTS if isinstance(document.get(key), list)), [])
    if _are_records(listed):
        return {str(each.get("id", at)): str(each["name"]) for at, each in enumerate(listed) if "name" in each}
    return {str(at): str(name) for at, name in enumerate(listed)}


def _with_name(value: Any, names: dict[str, str], key: str = "") -> Any:
    if isinstance(value, dict):
        return {inner: _with_name(each, names, inner) for inner, each in value.items()}
    if key not in ("label", "class", "category") or (isinstance(value, str) and value in names.values()):
        return value
    return names.get(whole(str(value)), value)


def _holds_rows(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(each, dict | list) for each in value))


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)
