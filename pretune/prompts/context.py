"""The learned context of CoOp (Zhou et al., 2022): its length, its start, and where the class name stands."""

from pretune.kinds import Integer, OneOf, Text
from pretune.prompts.parameter import Parameter

PHRASE = "a photo of a"
RANDOM = "random"

PARAMETERS = [
    Parameter(
        "context_length",
        Integer(1, 256),
        f"Learned tokens. Unset, it is the length of the phrase (of `{PHRASE}` for a random start).",
        default=None,
    ),
    Parameter(
        "init",
        Text(f"a phrase without {{}}, or {RANDOM}", lambda phrase: bool(phrase) and "{}" not in phrase),
        "What the context starts from.",
        default=PHRASE,
    ),
    Parameter("class_position", OneOf(("end", "middle", "front")), "Where the class name stands.", default="end"),
]
