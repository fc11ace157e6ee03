"""This is Gaussian discriminant analysis (Wang et al., 2024).

A trained class's logit is z + *a* (mᵀPx - mᵀPm / 2). Here m is the class's mean feature, and P is the inverse of the
covariance that all the classes share.

With `gda_unseen: true`, it also models each unseen class, on that class's text feature and the 64 training features
nearest to it. It then divides the unseen classes' probability among them in the same way, with `gda_unseen_strength` in
place of *a*. Base images cannot show what that does, so they never move it. The prompt file must hold the feature of
every fitted view for this, at 2 kB each on CLIP ViT-B/16.

The method `gda` is the authors' base-to-new form, with `gda_unseen` and without `gda_shrinkage`. The authors
choose one strength for both halves, on the whole validation split. That gave 0.1 in 20 of their 33 runs, and on every
seed of EuroSAT, where the preset fixes it.
"""

from dataclasses import dataclass, replace

from pretune.errors import InputError
from pretune.features.needs import Needs
from pretune.kinds import Real
from pretune.parts.core.arguments import Scored, Shots
from pretune.parts.core.lazy import Tensor, functional, torch
from pretune.parts.core.parameter import Parameter
from pretune.parts.heads import Head, strength_parameter
from pretune.parts.zero_shot import template_parameter

_STRENGTHS = (1, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 3, 10, 30, 100, 300)
# An unseen class is modelled on so many rows nearest to its text feature, which itself counts as so many more.
_NEIGHBOURS, _TEXT_ROWS = 64, 16
_NO_SPREAD = 1e-9
_SAME = "same"


@dataclass(frozen=True)
class _Unseen:
    """The discriminant of some list of classes' unseen ones, and what it follows from."""

    rows: Tensor
    all_text: Tensor
    unseen: Tensor
    weight: Tensor
    bias: Tensor


class Gda(Head):
    """Each class is a Gaussian around its mean, and all share one covariance."""

    name = "gda"
    fits = (*Head.fits, "weight", "bias", "rows")
    fewest_rows = 2

    head_strength = strength_parameter(_STRENGTHS)
    gda_shrinkage = Parameter(True, "Shrink the covariance towards a sphere.")
    gda_unseen = Parameter(False, "Model each unseen class too, on the shots nearest to its name.")
    gda_unseen_strength = Parameter(
        0.1,
        "What the unseen classes' discriminant is multiplied by. With same, that is head_strength.",
        when={"gda_unseen": True},
        kind=Real(0, or_word=_SAME),
    )
    template = template_parameter(when={"gda_unseen": True})

    _latest_unseen: _Unseen | None = None

    def needs(self) -> Needs:
        return replace(super().needs(), template=self.template if self.gda_unseen else None)

    def fit(self, shots: Shots) -> dict[str, Tensor]:
        rows, labels = self.rows(shots)
        x, counts = rows.double(), len(shots.features) * shots.class_sizes
        sums = x.new_zeros(len(counts), x.shape[1]).index_add(0, labels, x)
        means = sums / counts.clamp(min=1)[:, None]
        centred = x - means[labels]
        if centred.square().sum() < _NO_SPREAD:
            raise InputError("head: gda needs a spread, and each class's shots all look alike. Raise shots.")
        if self.gda_shrinkage:
            precision = torch.cholesky_inverse(torch.linalg.cholesky(_shrunk(centred))) * x.shape[1]
        else:
            weighted = centred / (counts[labels, None] - 1).clamp(min=1)
            precision = _inverse(weighted.T @ centred / (counts > 0).sum())
        weight, bias = _discriminant(means, precision)
        beside_text, _ = shots.rows()
        kept = beside_text if self.gda_unseen else beside_text[:0]
        return super().fit(shots) | {"weight": weight, "bias": bias, "rows": kept}

    def head_logits(self, image: Tensor, scale: float) -> Tensor:
        return functional.linear(image, self.fitted["weight"], self.fitted["bias"])

    def scores(self, scored: Scored) -> Tensor:
        scored = replace(scored, logits=super().scores(scored))
        if not self.gda_unseen:
            return scored.logits
        own = functional.linear(scored.image, *self._of_unseen(scored))
        strength = self.head_strength if self.gda_unseen_strength == _SAME else self.gda_unseen_strength
        return scored.redivided(~self.knows(scored), scored.logits + strength * own)

    def _of_unseen(self, scored: Scored) -> tuple[Tensor, Tensor]:
        """Return weights and biases, with zeros for the classes that it knows. They are slow to find, and are kept."""
        rows, all_text, latest = self.fitted["rows"], scored.frozen_text[self.template], self._latest_unseen
        if latest and latest.rows is rows and latest.all_text is all_text:
            return latest.weight, latest.bias
        unseen = ~self.knows(scored)
        text, weight, bias = all_text[unseen], torch.zeros_like(all_text), all_text.new_zeros(len(all_text))
        if latest and latest.rows is rows and torch.equal(latest.all_text[latest.unseen], text):
            weight[unseen], bias[unseen] = latest.weight[latest.unseen], latest.bias[latest.unseen]
        elif len(text):
            weight[unseen], bias[unseen] = _unseen_discriminant(rows, functional.normalize(text, dim=-1))
        if len(text) or not latest:
            self._latest_unseen = _Unseen(rows, all_text, unseen, weight, bias)
        return weight, bias


def _unseen_discriminant(rows: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
    nearest = (text @ rows.T).topk(min(_NEIGHBOURS, len(rows)), dim=1).indices
    means, total = [], text.new_zeros(text.shape[1], text.shape[1], dtype=torch.float64)
    for feature, places in zip(text.double(), nearest, strict=True):
        neighbours = rows[places].double()
        means.append((neighbours.sum(dim=0) + _TEXT_ROWS * feature) / (len(places) + _TEXT_ROWS))
        total += torch.linalg.inv(_shrunk(neighbours - feature))
    return _discriminant(torch.stack(means), text.shape[1] * total / len(text))


def _shrunk(centred: Tensor) -> Tensor:
    """Return (n - 1) S + trace(S) I, where S is the covariance of these n rows."""
    from pretune.backbone.compute import product

    single = centred.float()  # which is enough, since the sphere keeps it far from singular
    scatter = product(single.T, single).double()
    sphere = torch.eye(len(scatter), dtype=scatter.dtype, device=scatter.device)
    return scatter + sphere * scatter.trace() / (len(centred) - 1)


def _inverse(matrix: Tensor) -> Tensor:
    """Return the pseudo-inverse, which leaves out the directions that it would in single precision, as published."""
    inverse: Tensor = torch.linalg.pinv(matrix, rtol=len(matrix) * torch.finfo(torch.float32).eps, hermitian=True)
    return inverse


def _discriminant(means: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
    """Return weights and biases. What all the classes share is taken out, since it would only cost precision."""
    weight = means @ precision
    bias = -(weight * means).sum(dim=1) / 2
    return (weight - weight.mean(dim=0)).float(), (bias - bias.mean()).float()
