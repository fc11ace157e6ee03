"""Some class names score high on every image of a domain, and so draw images that are not theirs.

Training takes that bias out of the trained names, but not out of unseen ones. With `unseen_centring`, an unseen name's
logit loses that share of its logit for the mean shot, in which all the trained classes weigh alike. The unseen names
together keep their probability. This is the image side of Distribution Normalization (Zhou et al., 2023), which takes
half, with the shots in place of test images.

It needs no image or name of a new class until it predicts, and each image's answer depends on no other. It suits names
for images like the shots, so leave it off in a prompt that will meet other kinds of image.
"""

from pretune.features.needs import Needs
from pretune.kinds import Real
from pretune.parts.core.arguments import Scored, Shots
from pretune.parts.core.lazy import Tensor
from pretune.parts.core.parameter import WITH_SHOTS, Condition, Parameter
from pretune.parts.core.part import Part


class Centring(Part):
    """With a fusion, a class has no one text feature whose bias could be known."""

    name = "unseen_centring"
    order = 75
    requires = Condition(
        f"{WITH_SHOTS.text}, without a fusion",
        (*WITH_SHOTS.reads, "fusion"),
        lambda params: WITH_SHOTS.holds(params) and params.get("fusion", "none") == "none",
    )
    fits = ("centre",)

    unseen_centring = Parameter(
        0.0, "The share of its logit for the mean shot that each unseen name loses.", kind=Real(0, at_most=1)
    )

    def needs(self) -> Needs:
        return Needs(views=1)

    def fit(self, shots: Shots) -> dict[str, Tensor]:
        rows, labels = shots.rows()
        weights = 1 / shots.class_sizes[labels]
        return {"centre": weights @ rows / weights.sum()}

    def scores(self, scored: Scored) -> Tensor:
        assert scored.text is not None
        biases = scored.scale * scored.text @ self.fitted["centre"]
        return scored.redivided(scored.trained < 0, scored.logits - self.unseen_centring * biases)
