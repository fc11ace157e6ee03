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
- Skip Tuning reads the data's `template`, where its authors pick another for each data set.
- No paper covers SigLIP. Its attention pooling is never tuned.

#### `tuning: layers`

This tunes whole upper layers, as in Skip Tuning (Wu et al., 2025).

It trains every weight from the layer `tuning_from` on, with the final norms and the projections. Each run's prompt file
then takes 250 MB on CLIP ViT-B/16.

#### `tuning: lora`

This is CLIP-LoRA (Zanella and Ben Ayed, 2024).

It trains a product of two matrices, of rank `lora_rank`, beside each query, key and value projection. The product
starts at zero, and is scaled by `lora_alpha` over the root of the rank. Outside training it is merged into the weights,
so it makes predictions no slower.

The words that all the classes share are computed once. So, unlike in the paper, the dropout treats them alike for every
class.

#### `tuning: mmrl`

This is MMRL (Guo and Gu, 2025), which trains tokens that both towers share.

Each tuned layer maps the tokens to its own width, and inserts them. In the image tower they also give the image a
second feature. The logits of that feature take 0.3 of the loss, and have a share of 0.3 among the trained classes. Like
a head, they only divide the probability that those classes already have.

On SigLIP, the tokens are dropped before the attention pooling.

#### `tuning: mmrlpp`

This is MMRL++ (Guo and Gu, 2025), which is MMRL with a sixth of the weights.

A tower's layers share one map, and each adds a bias and a product of rank 4. The second feature has the frozen
projection, plus a product of rank 64. Above the first tuned layer, the new tokens take only the share `mmrl_renewal`,
and the rest is what the layer below made of the earlier ones.

#### `tuning: norms`

This is the first stage of 2SFS (Farina et al., 2025). It trains the gain and the bias of every layer norm. Its
authors leave out the norms before the first layer and after the last, as `outer_norms: false` does.
"""

import copy
import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pretune.features.needs import Needs
from pretune.kinds import Integer, Real
from pretune.parts.context import PUBLISHED_RANDOM_STD
from pretune.parts.core.arguments import CrossEntropy, LabelledBatch, Output, Replacements, Scored, Towers
from pretune.parts.core.lazy import Module, Tensor, functional, nn, torch
from pretune.parts.core.parameter import Parameter, Params
from pretune.parts.core.part import Part

if TYPE_CHECKING:
    from pretune.backbone.transformer import Changes, Transformer

_FACTOR = Real(0, low_allowed=False)


_PROJECTIONS = {"query": [0], "key_value": [1, 2]}
"""A tower's linear layers, with the places of theirs among the three pairs of factors."""

_SECOND_SHARE = 0.3
_LAYER_RANK, _PROJECTION_RANK = 4, 64


def tunes_images(params: Params) -> bool:
    return bool(params.get("tuning", "none") != "none" and params.get("tuning_towers") != "text")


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


class Layers(Replacing):
    """Every weight from the first tuned layer on, the final norm and the projection included."""

    name = "layers"

    tuning_from = first_layer_parameter(7)
    # A context's usual rate then gives these the published one.
    tuning_rate = rate_parameter(0.01)

    def tunes(self, name: str) -> bool:
        return True


class Lora(Tuning):
    """A product of two thin matrices joins each query, key and value projection. Outside training it is merged in."""

    name = "lora"

    lora_rank = Parameter(2, "The inner width of each of LoRA's products.", kind=Integer(1, 1024))
    lora_alpha = Parameter(1.0, "Each of LoRA's products is scaled by this over the root of the rank.", kind=Real(0))
    lora_dropout = Parameter(0.25, "The dropout on the input of each of LoRA's products.", kind=Real(0, below=1))

    def weights_for(self, tower: "Transformer") -> Module:
        layers, bound = tower.layers - self.first, 1 / math.sqrt(tower.width)
        down = torch.empty(layers, 3, self.lora_rank, tower.width).uniform_(-bound, bound)
        return nn.ParameterDict({"down": down, "up": torch.zeros(layers, 3, tower.width, self.lora_rank)})

    def changes_from(self, side: str) -> "Changes":
        from pretune.backbone.transformer import Changes

        own, scale = self.weights[side], self.lora_alpha / math.sqrt(self.lora_rank)
        factors = {
            f"{layer}.{name}": [(downs[place], ups[place]) for place in places]
            for layer, (downs, ups) in enumerate(zip(own["down"], scale * own["up"], strict=True), self.first)
            for name, places in _PROJECTIONS.items()
        }
        if self.weights.training:
            return Changes(self.first, additions={name: partial(self._added, each) for name, each in factors.items()})
        updates = {f"{name}.weight": torch.cat([up @ down for down, up in each]) for name, each in factors.items()}
        return Changes(self.first, {name: self.towers[side].copy_of(name) + each for name, each in updates.items()})

    def _added(self, factors: list[tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
        return torch.cat([functional.dropout(x, self.lora_dropout) @ down.T @ up.T for down, up in factors], dim=-1)


class Mmrl(Tuning):
    """Each upper layer of each tower maps one set of tokens to its own width, and inserts them.

    In the image tower they also give a second feature, which has a say among the trained classes alone.
    """

    name = "mmrl"
    merges = False

    tuning_from = first_layer_parameter(6)
    mmrl_tokens = Parameter(5, "How many tokens the towers share.", kind=Integer(1, 256))
    mmrl_width = Parameter(
        512, "The width of the shared tokens, before each layer maps them to its own.", kind=Integer(1, 8192)
    )

    def weights_for(self, tower: "Transformer") -> Module:
        first = nn.Linear(self.mmrl_width, tower.width)
        return nn.ModuleList(copy.deepcopy(first) for _ in range(self.first, tower.layers))

    def build(self, towers: Towers, classes: list[str]) -> Module:
        weights = super().build(towers, classes)
        weights.shared = nn.Parameter(PUBLISHED_RANDOM_STD * torch.randn(self.mmrl_tokens, self.mmrl_width))
        if "image" in self.sides:
            weights.projection = self.second_projection(towers.feature_width, towers.vision_width)
        return weights

    def second_projection(self, outputs: int, inputs: int) -> "Tensor | Module":
        return nn.Parameter(torch.randn(outputs, inputs) / math.sqrt(inputs))

    def changes_from(self, side: str) -> "Changes":
        from pretune.backbone.transformer import Changes

        tokens = torch.stack([layer(self.weights.shared) for layer in self.weights[side]])
        return Changes(self.first, tokens=tokens, token_head=self.weights.projection if side == "image" else None)

    def cross_entropy(self, inputs: CrossEntropy, batch: LabelledBatch) -> CrossEntropy:
        return replace(inputs, weight=inputs.weight * (1 - _SECOND_SHARE)) if "image" in self.sides else inputs

    def loss(self, output: Output, batch: LabelledBatch) -> Tensor | float:
        if output.second_logits is None:
            return 0.0
        return _SECOND_SHARE * functional.cross_entropy(output.second_logits, batch.labels)

    def scores(self, scored: Scored) -> Tensor:
        if scored.second_logits is None:
            return scored.logits
        is_trained = scored.trained >= 0
        return scored.redivided(is_trained, scored.logits.lerp(scored.second_logits, _SECOND_SHARE))


class MmrlPlusPlus(Mmrl):
    """MMRL whose layers share one map, and whose tokens keep some of what the layer below made of them."""

    name = "mmrlpp"

    mmrl_renewal = Parameter(
        0.9, "The share that a layer's new tokens take from the earlier ones.", kind=Real(0, at_most=1)
    )

    def weights_for(self, tower: "Transformer") -> Module:
        shared, layers = nn.Linear(self.mmrl_width, tower.width), tower.layers - self.first
        weights = _factors(_LAYER_RANK, layers, tower.width, self.mmrl_width)
        return nn.ParameterDict(weights | {"weight": shared.weight, "bias": shared.bias.detach().repeat(layers, 1, 1)})

    def second_projection(self, outputs: int, inputs: int) -> Module:
        return nn.ParameterDict(_factors(_PROJECTION_RANK, outputs, inputs))

    def changes_from(self, side: str) -> "Changes":
        from pretune.backbone.transformer import Changes

        own, head = self.weights[side], None
        tokens = self.weights.shared @ (own["weight"] + own["left"] @ own["right"]).mT + own["bias"]
        if side == "image":
            added = self.weights.projection["left"] @ self.weights.projection["right"]
            frozen = self.towers[side].weights.get("head.weight")
            head = added + (torch.eye(*added.shape, device=added.device) if frozen is None else frozen)
        return Changes(self.first, tokens=tokens, token_head=head, renewal=self.mmrl_renewal)


def _factors(rank: int, *shape: int) -> dict[str, Tensor]:
    """Return two whose product has this shape, and starts at zero."""
    *layers, outputs, inputs = shape
    right = torch.empty(*layers, rank, inputs).uniform_(-1, 1) / math.sqrt(rank)
    return {"left": torch.zeros(*layers, outputs, rank), "right": right}


class Norms(Replacing):
    """The gain and the bias of every layer norm."""

    name = "norms"

    outer_norms = Parameter(True, "Also tune the norms before a tower's first layer and after its last.")

    def tunes(self, name: str) -> bool:
        return "norm" in name and (self.outer_norms or name[0].isdigit())
