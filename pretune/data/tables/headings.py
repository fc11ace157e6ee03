"""The headings that columns are known by."""

import re
from collections.abc import Sequence

from pretune.data.split_names import name_words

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
