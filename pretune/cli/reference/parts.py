"""The parts, from the docstrings of their modules."""

import sys
from collections.abc import Iterator

from pretune.cli.reference.markdown import code, docstring
from pretune.parts.core.registry import BUILT_IN
from pretune.training import choosing

# Each heading has some modules of `pretune.parts`. A package stands for all the parts in it.
_HEADINGS = {
    "The context": ["context", "zero_shot"],
    "Training": ["schedule", "balance", "label_smoothing", "average", "class_skipping", "optimizers"],
    "Encoders": ["encoders"],
    "Regularisers": ["regularizers"],
    "Deep prompts": ["deep", "vision"],
    "Class-aware prompts": ["tcp"],
    "Temporal heads": ["temporal"],
    "Fusions": ["fusions"],
    "Heads": ["heads"],
    "Blending": ["blend"],
    "Class descriptions": ["descriptions"],
    "Tuning": ["tuning"],
}


def parts() -> Iterator[str]:
    yield "A configuration is a mix of these parts. A shot is a training image, and a view is one augmented copy of it."
    for heading, names in _HEADINGS.items():
        yield f"### {heading}"
        for name in names:
            yield from _described(f"pretune.parts.{name}")
    yield "### Values that are chosen automatically"
    yield docstring(choosing)


def _described(name: str) -> Iterator[str]:
    yield docstring(sys.modules[name])
    members: dict[str, list[str]] = {}
    for part in BUILT_IN.parts:
        if part.__module__.startswith(f"{name}."):
            members.setdefault(part.__module__, []).append(code(f"{part.family}: {part.name}"))
    for module, switches in members.items():
        yield f"#### {' and '.join(switches)}"
        yield docstring(sys.modules[module])
