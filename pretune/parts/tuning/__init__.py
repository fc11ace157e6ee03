"""`tuning` trains something inside the frozen towers, in place of a prompt or beside one.

Each step then runs the image tower's upper layers, so this is far slower than training a prompt on cached features. A
tuning acts from the layer `tuning_from` upwards, in the `tuning_towers`, and nothing below that layer is computed
twice. It trains at `tuning_rate` times `lr`, which lets it share an optimiser with a context. Every tuning mixes with
regularisers, heads and blending. To mix one with an encoder or a fusion, start from a method that has a context, as in
`--method pre --set tuning=lora`.

The image tower must be a Vision Transformer like CLIP's or SigLIP's. pretune compares its own layers with the library's
on one image, and refuses a tower that differs, such as one with layer scales or mean pooling. `tuning_towers: text`
works with any image tower.

The backbone is never changed in place, and the prompt file holds the trained tensors alone. For `lora`, `norms` and
`layers`, `pretune export` also writes `merged/`. That is a checkpoint in the backbone's own format, which open_clip or
transformers loads without pretune. It has only the tuned towers. Any context, head or blend stays in the prompt file,
and so in the MLflow model.

Departures from the papers:

- Training cycles through `views` stored views of each shot, where the authors crop afresh each time.
- The text is the data's `template`. Skip Tuning's authors pick another for each data set.
- No paper covers SigLIP. Its attention pooling is never tuned.
"""

from typing import TYPE_CHECKING

from pretune.features.needs import Needs
from pretune.kinds import Integer, Real
from pretune.parts.core.arguments import Replacements, Towers
from pretune.parts.core.lazy import Module, Tensor, nn
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import Part

if TYPE_CHECKING:
    from pretune.backbone.transformer import Changes, Transformer

_FACTOR = Real(0, low_allowed=False)


def first_layer_parameter(published: int) -> Parameter:
    return Parameter(published, "The lowest layer that is tuned, counted from 1.", kind=Integer(1, 128), listed=True)


def rate_parameter(default: float) -> Parameter:
    return Parameter(default, "What is tuned inside the towers trains at this many times lr.", kind=_FACTOR)


class Tuning(Part):
    """It has weights of its own for each tower that it tunes, under that tower's name.

    None touches the frozen weights: each returns `Changes`, which a pass takes.
    """

    family = "tuning"
    order = 48
    also_reads = ("vision",)
    merges = True

    tuning = Parameter("none", "What is trained inside the towers.")
    tuning_towers = Parameter(["both", "image", "text"], "Which of the two towers are tuned.")
    tuning_from = first_layer_parameter(1)
    tuning_rate = rate_parameter(1.0)
    tuning_image_rate = Parameter(
        1.0, "A further factor on the learning rate in the image tower.", when={"tuning_towers": "both"}, kind=_FACTOR
    )

    @property
    def sides(self) -> list[str]:
        return ["image", "text"] if self.tuning_towers == "both" else [self.tuning_towers]

    @property
    def first(self) -> int:
        """The lowest tuned layer, counted from 0, which is also how many stay frozen."""
        return int(self.tuning_from) - 1

    def weights_for(self, tower: "Transformer") -> Module:
        """Return what to train in one tower."""
        raise NotImplementedError

    def changes_from(self, side: str) -> "Changes":
        """Return what those weights do to that tower."""
        raise NotImplementedError

    def check(self, towers: Towers) -> list[str]:
        if "image" in self.sides and not (towers.image and towers.image.takes_changes):
            return [
                f"tuning: {self.name} needs an image tower like CLIP's or SigLIP's, and this one has other layers or "
                "another pooling. Use another backbone, or tuning_towers: text."
            ]
        depths = {side: towers.transformer(side).layers for side in self.sides}
        return [
            f"tuning_from: {self.tuning_from} is beyond the {side} tower's {layers} layers. Use {layers} or less."
            for side, layers in depths.items()
            if self.tuning_from > layers
        ]

    def needs(self) -> Needs:
        if "image" not in self.sides:
            return Needs()
        is_prompted = self.params.get("vision", "none") != "none"
        return Needs(pixels=True) if is_prompted or not self.first else Needs(hidden=(self.first,))

    def build(self, towers: Towers, classes: list[str]) -> Module:
        self.towers = {side: towers.transformer(side) for side in self.sides}
        return nn.ModuleDict({side: self.weights_for(tower) for side, tower in self.towers.items()})

    def rate_factor(self, weight_name: str) -> float:
        further = self.tuning_image_rate if weight_name.startswith("image.") else None
        return float(self.tuning_rate * (further or 1))

    def replacements(self) -> Replacements:
        return Replacements(changes=self.changes)

    def changes(self, side: str) -> "Changes | None":
        return self.changes_from(side) if side in self.sides else None


class Replacing(Tuning):
    """Trains copies of some of a tower's weights."""

    def tunes(self, name: str) -> bool:
        """Tell whether a weight from the first tuned layer upwards, such as `7.norm1.bias`, is among them."""
        raise NotImplementedError

    def weights_for(self, tower: "Transformer") -> Module:
        names = [name for name in tower.weights if self._is_reached(name) and self.tunes(name)]
        # torch keeps dots for the paths of modules.
        return nn.ParameterDict({name.replace(".", "/"): tower.copy_of(name) for name in names})

    def changes_from(self, side: str) -> "Changes":
        from pretune.backbone.transformer import Changes

        weights: dict[str, Tensor] = {name.replace("/", "."): each for name, each in self.weights[side].items()}
        return Changes(self.first, weights)

    def _is_reached(self, name: str) -> bool:
        place = name.partition(".")[0]
        if place.isdigit():
            return int(place) >= self.first
        return place in ("norm", "head") or (place == "entry_norm" and not self.first)
