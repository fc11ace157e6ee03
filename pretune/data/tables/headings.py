"""The headings that columns are known by."""

import re
from collections.abc import Sequence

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
_FLAG = re.compile(r"(?:is)?(train|val|test)(?:ing|id|idation)?(?:image|img|set|data)?")


def key_of(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def ranked(role: str, header: Sequence[str]) -> list[list[int]]:
    """Return the columns whose headings suit a role, in groups from the likeliest to the least likely."""
    keys = [*map(key_of, header)]
    groups = ([at for at, key in enumerate(keys) if key in line.split()] for line in _RANKED[role])
    return [group for group in groups if group]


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
