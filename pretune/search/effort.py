"""A rough guess at a configuration's training time, by which the sampler tries cheap ones first.

Measured times would be closer, but would make a search's proposals depend on its machine.
"""

from pretune.parts.core.parameter import Params
from pretune.parts.core.part import Part
from pretune.parts.core.registry import Registry

# About those of a small data set.
_SHOTS, _SHOTS_A_CLASS, _NAME_TOKENS = 80, 16, 24
# An image through a B/16 tower, in text tokens.
_IMAGE_TOKENS = 400


def effort(params: Params, registry: Registry) -> float:
    """Return a number of tokens through the text tower."""
    if "epochs" not in params:
        return 0
    batch = min(params["batch_size"], _SHOTS)
    given = params.get("total_steps") or _SHOTS_A_CLASS * (params.get("steps_per_shot") or 0)
    steps = given or params["epochs"] * (_SHOTS // batch)
    parts = registry.parts_of(params)
    text = (_NAME_TOKENS + (params.get("context_length") or 4)) * (batch if parts.having(Part.fuse) else 1)
    through_tower = params.get("vision", "none") != "none" or bool(parts.replacements.changes)
    return float(steps * (text + through_tower * batch * _IMAGE_TOKENS))
