"""From a JSON or XML document to a record for each image, by the document's shape and whichever tool wrote it."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from pretune.data.files import JSON_LINES, is_image
from pretune.data.labels import whole
from pretune.data.splits import SPLIT_NAMES, name_words
from pretune.errors import InputError, cause_of

# In lower case and without punctuation. A heading in an earlier line wins over any in a later one.
_RANKED = {
    "path": (
        "path",
        "image file filename filepath imagepath imagefile imagename img",
        "paths images files filenames filepaths imagepaths imgpath imgname fname photo picture video videopath",
        "imageid imgid videoid fileid idcode",
        "id",
    ),
    "label": (
        "label",
        "class classname category labels",
        "labelname categoryname classlabel classes categories choice species breed target diagnosis dx tag tags",
        "labelid classid categoryid labelindex classindex classidx y",
    ),
    "split": ("split", "set subset"),
}
_NESTED_ONLY = {"label": "choices taxonomy displayname"}
_FLAG = re.compile(r"(?:is)?(train|val|test)(?:ing|id|idation)?(?:image|img|set|data)?")
_GROUPS = "patient subject participant person individual lesion case study series slide specimen group"
_GROUPS += " video clip sequence seq burst shoot session episode event track deployment"
_GROUP = re.compile(rf"(?:{'|'.join(_GROUPS.split())})(?:id|uid|no|nr|num|number|name|code|key)?")
# These are looked for among a heading's words.
_OF_ORIGINS = "site clinic hospital centre center lab location station camera device scanner source batch"
_OF_ORIGINS += " author photographer annotator user owner license licence"
_OF_FACTS = "width height size bytes date time datetime timestamp created updated at count confidence"
_OF_FACTS += " folder dir directory path format extension version"
_OF_LABELS = "label class category species breed diagnosis target truth grade severity stage level kind type"
_OF_MODELS = "pred predicted prediction predictions draft drafts"

_CLASS_LISTS = ("classes", "class_names", "categories", "names")
_KEY = "file_id"

Record = dict[str, Any]


def key_of(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def ranked(role: str, header: Sequence[str]) -> list[list[int]]:
    """Return the columns whose headings suit a role, in groups from the likeliest to the least likely.

    After all the whole headings comes the last key of one such as `result.label`, and then the key before that.
    """
    nested = {at: heading.split(".") for at, heading in enumerate(header) if not _has_word(heading, _OF_MODELS)}
    last = {at: key_of(keys[-1]) for at, keys in nested.items() if keys[1:]}
    outer = {at: key_of(nested[at][-2]) for at, key in last.items() if key in ("name", "value", "text")}
    known = _RANKED.get(role, ())
    telling = [*known[:3], _NESTED_ONLY.get(role, "")]
    whole = {at: key_of(heading) for at, heading in enumerate(header)}
    tiers = [(whole, known), (last, telling), (outer, telling)]
    groups = ([at for at, key in keys.items() if key in line.split()] for keys, lines in tiers for line in lines)
    return [group for group in groups if group]


def names_a_group(heading: str) -> bool:
    return any(_GROUP.fullmatch(key_of(name)) for name in (heading, heading.rpartition(".")[2]))


def names_an_origin(heading: str) -> bool:
    """Tell a column that says where an image is from, rather than what it shows."""
    return names_a_group(heading) or _has_word(heading.rpartition(".")[2], _OF_ORIGINS)


def names_a_fact(heading: str) -> bool:
    """Tell a column about the file, or about a model's answer, from one that a person may have labelled."""
    is_fact = _has_word(heading.rpartition(".")[2], _OF_FACTS) and not hints_at_labels(heading)
    return is_fact or _has_word(heading, _OF_MODELS)


def hints_at_labels(heading: str) -> bool:
    return _has_word(heading.rpartition(".")[2], _OF_LABELS)


def _has_word(heading: str, words: str) -> bool:
    return not {*name_words(heading)}.isdisjoint(words.split())


def is_known(heading: str) -> bool:
    return any(ranked(role, [heading]) for role in _RANKED)


def could_be_a_class(heading: str) -> bool:
    """A one-hot table may have a class called `tag`, but none called `label`."""
    return key_of(heading) not in ("label", "labels", "class", "classname", "category", "target")


def names_path_and_label(header: Sequence[str]) -> bool:
    return bool(ranked("path", header) and ranked("label", header))


def flagged_split(heading: str) -> str | None:
    """Return the split that a heading such as `is_valid` asks about."""
    match = _FLAG.fullmatch(key_of(heading))
    return match[1] if match else None


def hints_at_splits(heading: str) -> bool:
    return bool(re.search("split|fold(?!er)|partition|usage|holdout", key_of(heading)))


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
