"""Labels as people and tools spell them: "no label" in its many forms, and whole numbers, such as `7` and `7.0`."""

import json
import re
from collections.abc import Collection

from pretune.data.dataset import Reading, advice
from pretune.errors import some

_OF_SPREADSHEETS = "#n/a #nv #value! #ref! #name? #div/0! #num! #null! (blank)"
NO_VALUES = frozenset(
    ["", *rf"na n/a n.a. <na> nan null undefined \n - -- ? ?? ??? . {_OF_SPREADSHEETS}".split(), "\u2013", "\u2014"]
)
"""What stands in any column for a missing value, in lower case."""

# Without case, spaces and punctuation.
_DONE = "labe?ll?ed|annotated|tagged|sorted|classified|categori[sz]ed|assigned"
_NO_LABEL = re.compile(
    rf"(?:(?:un|non|not|notyet|tobe)(?:{_DONE})|(?:no|without|missing)(?:label|class|annotation|category)s?"
    r"|to(?:label|sort|annotate)|tbd|todo|(?:label|class)nan)(?:images?|imgs|photos|data|set)?\d*"
)
# Each of these is a class like any other beside its kin: None beside Mild, Na beside Fe, or - beside +.
_KIN = {r"None": r"[A-Z][a-z].*", r"[Nn]a": r"[A-Za-z][a-z]", r"[^\w\s]": r"[^\w\s]"}
_DOUBTFUL = re.compile(
    r"(?i)none|nil|unknown|missing|n\.?a|un(set|determined)|no.?data|not.?(set|available|applicable)|-(1|99+)(\.0)?|--+"
)
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def spreadsheet_text(text: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text


def from_spreadsheet_text(cell: str) -> str:
    return cell.removeprefix("'") if cell[1:].startswith(FORMULA_STARTS) else cell


def is_no_value(cell: str) -> bool:
    return cell.lower() in NO_VALUES or cell.lower() == "none"


def no_labels(names: Collection[str], reading: Reading) -> set[str]:
    """Return those of some data's labels that stand for no class."""
    suspects = {name for name in names if _sounds_missing(name)}
    others = [name for name in names if name not in suspects]
    missing = {name for name in suspects if not _has_kin(name, others)}
    numbers = {name.removesuffix(".0") for name in names}
    if {"0", "1", "2"} <= numbers and "-2" not in numbers:  # without a 2, -1 may be one end of a scale
        missing |= {"-1", "-1.0"} & {*names}
    return {name for name in missing if not reading.keeps(name)}


def left_out_warning(where: str, names: Collection[str]) -> str:
    """`where` says what was left out, and `names` is what stood there in place of a class."""
    text = f"{where} are left out as unlabelled."
    if not names:
        return text
    return f"{text} If {_quoted(names)} is a class, name it, as in {naming(min(names))}."


def doubt_warnings(classes: Collection[str], reading: Reading) -> list[str]:
    """One of only two classes must be meant as one."""
    doubtful = [name for name in classes if _DOUBTFUL.fullmatch(name) and not reading.keeps(name)]
    if not doubtful or len(classes) < 3:
        return []
    return [
        f"{_quoted(doubtful)} is taken for a class. If it means that an image has no label, call it 'unlabelled' "
        f"instead. To confirm the class, name it, as in {naming(min(doubtful))}."
    ]


def naming(name: str) -> str:
    """Return the setting that makes a name a class."""
    return advice("class_names", json.dumps({name: name}, ensure_ascii=False))


def _sounds_missing(name: str) -> bool:
    letters = re.sub(r"[\W_]", "", name.lower())
    is_bracketed = letters in ("none", "null", "nan", "na") and name[0] in "(<[_"
    return name.lower() in NO_VALUES or name == "None" or is_bracketed or bool(_NO_LABEL.fullmatch(letters))


def _has_kin(name: str, others: list[str]) -> bool:
    kinds = [kin for spelling, kin in _KIN.items() if re.fullmatch(spelling, name)]
    return any(re.fullmatch(kin, other) for kin in kinds for other in others)


def _quoted(names: Collection[str]) -> str:
    return some([f"'{name}'" for name in sorted(names)]).replace("', '", "' or '")


def whole(text: str) -> str:
    """Return `7` for `7.0`, and any other text as it is."""
    match = re.fullmatch(r"(-?\d+)\.0+", text)
    return match[1] if match else text


def one_spelling(labels: Collection[str], reading: Reading) -> dict[str, str]:
    """Return what to call each label, so that a number is one class. The spelling that the user names wins."""
    spellings = {*labels, *reading.named}
    if reading.is_literal or len({*map(whole, spellings)}) == len(spellings):
        return {label: label for label in labels}
    named = {whole(name): name for name in sorted(reading.named)}
    return {label: label if label in reading.named else named.get(whole(label), whole(label)) for label in labels}
