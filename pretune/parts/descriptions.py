"""Your own sentences about each class can join its frozen text feature, after CuPL (Pratt et al., 2023).

The setting `descriptions` names their file. A class's sentences are encoded, normalised and averaged. The result takes
the share `description_weight` of that class's frozen text feature, which is 0.5 unless you set or search it. A class
without sentences keeps its template.

This acts wherever the frozen text is read: in a method without a context, a blend, a regulariser, `tcp`, `clap` and
`gda_unseen`. A configuration that reads no frozen text is refused. A search's zero-shot baseline runs without
descriptions.

The prompt file holds its own classes' descriptions as features, so it no longer needs their file. `--descriptions` on
`predict` and `evaluate`, or `descriptions=` in `load_prompt`, adds others or replaces those. That needs a prompt that
reads the frozen text when it predicts, which a regulariser alone does not. An exported model cannot take further
descriptions.
"""

from pretune.kinds import Real
from pretune.parts.core.arguments import Replacements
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

    def replacements(self) -> Replacements:
        return Replacements(frozen_features=self.frozen_features)

    def frozen_features(self, features: Tensor, described: Tensor) -> Tensor:
        lengths = features.norm(dim=1, keepdim=True)
        mixed = (features / lengths).lerp(described, self.description_weight)
        has_description = described.any(dim=1, keepdim=True)
        result: Tensor = lengths * functional.normalize(mixed, dim=1)
        return result.where(has_description, features)
