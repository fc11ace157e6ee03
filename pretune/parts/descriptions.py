"""Class descriptions, after CuPL (Pratt et al., 2023)."""

from pretune.kinds import Real
from pretune.parts.core.lazy import Tensor, functional
from pretune.parts.core.parameter import UNPROMPTED, Condition, Parameter, Params
from pretune.parts.core.part import Part

USUAL_WEIGHT = 0.5

_READS_FROZEN_TEXT = Condition(
    "a use for the frozen text, such as blend, tcp or a regularizer",
    ("template", "ensemble"),
    lambda params: "template" in params or "ensemble" in params,
)


def reads_frozen_text_once_saved(params: Params) -> bool:
    """A regulariser, and `clap` beside a prompt, are done with it by then."""
    return UNPROMPTED.holds(params) or any(params.get(name) for name in ("blend", "tcp", "gda_unseen"))


class Descriptions(Part):
    """Turns each frozen text feature towards the user's sentences about its class, and keeps its length."""

    name = "description_weight"
    order = 86
    requires = _READS_FROZEN_TEXT

    description_weight = Parameter(
        0.0,
        f"The descriptions' share of each frozen text feature. Giving descriptions makes the default {USUAL_WEIGHT}.",
        kind=Real(0, at_most=1),
    )

    def frozen_features(self, features: Tensor, described: Tensor) -> Tensor:
        lengths = features.norm(dim=1, keepdim=True)
        mixed = (features / lengths).lerp(described, self.description_weight)
        has_description = described.any(dim=1, keepdim=True)
        result: Tensor = lengths * functional.normalize(mixed, dim=1)
        return result.where(has_description, features)
