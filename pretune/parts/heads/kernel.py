"""This is kernel ridge regression on what the text gets wrong, after ProKeR (Bendou et al., 2025).

A trained class's logit is 12 (t z + *a* r(x) - t q(x)) - log n. Here r and q are kernel ridge regressions on the shots,
of the labels and of z. The class's mean z over all the shots is first taken out of z, and n is the class's number of
shots.

The head estimates t, the weight of the text, from the shots by least squares, and `kernel_text` scales it. So good
class names help most where shots are few, and meaningless ones do no harm. The Gaussian kernel measures distance after
evening out the coordinates and damping what varies within classes. It does so for each encoder apart, and they all
weigh alike.

A few shots can mislead where the names were right. So `kernel_prior` times s² z / m is added to the logit, where m is
the mean number of shots a class. s is z's own balanced accuracy on the shots, on a scale from 0 for chance to 1.

Each fitted view of each shot is a centre of the kernel. If there are more than 2,048, the centres are about 1,536 means
of similar rows of one class. The prompt file holds the centres, at 2 kB each on CLIP ViT-B/16 alone.
"""

from pretune.kinds import Real
from pretune.parts.core.arguments import Scored, Shots
from pretune.parts.core.lazy import Tensor, functional, torch
from pretune.parts.core.parameter import Parameter
from pretune.parts.heads import Head

# The regression's targets are 0 and 1, and so many times its outputs make logits.
_SCALE = 12
_TINY = 1e-8


class Kernel(Head):
    """The shots say how far to trust the class names, and correct them near each shot. Useless names get no say."""

    name = "kernel"
    fits = (*Head.fits, "metric", "origin", "centres", "of_labels", "of_text", "offsets", "trust", "bias")
    follows_text = True

    kernel_sharpness = Parameter(
        1.0, "How fast a training image's influence fades with distance.", kind=Real(0, low_allowed=False)
    )
    kernel_ridge = Parameter(0.25, "How loosely the shots are fitted.", kind=Real(0, low_allowed=False))
    kernel_text = Parameter(
        0.7,
        "The weight of the class names, as a share of the weight that suits the training images best.",
        kind=Real(0),
    )
    kernel_prior = Parameter(0.0, "How firmly a few shots are held to class names that suit them.", kind=Real(0))
    kernel_shrinkage = Parameter(
        5.0,
        "How many shots for each dimension it takes before what varies within classes is damped.",
        kind=Real(0, low_allowed=False),
    )

    def fit(self, shots: Shots) -> dict[str, Tensor]:
        from pretune.backbone.compute import product
        from pretune.features.kernel import fit_kernel, metric_of

        assert shots.text is not None
        (rows, labels), has_shots = self.rows(shots), shots.class_sizes > 0
        # Every class weighs alike, and a shot's views together weigh as one shot.
        weights = len(shots.labels) / has_shots.sum() / labels.bincount()[labels]
        origin = rows.mean(dim=0)
        widths = [each.shape[-1] for each in self.read(shots.features, shots.further)]
        blocks = (rows - origin).split(widths, dim=1)
        metrics = [metric_of(each, labels, len(shots.labels), self.kernel_shrinkage) for each in blocks]
        metrics = [(self.kernel_sharpness / len(metrics)) ** 0.5 * each for each in metrics]
        points = torch.cat([*map(product, blocks, metrics)], dim=1)

        logits = shots.scale * product(shots.rows()[0], shots.text.T)
        offsets = weights @ logits / weights.sum()
        hits = functional.one_hot(labels, len(has_shots)).float()
        targets, text = (_among(has_shots, each) for each in (hits, logits - offsets))
        fit = fit_kernel(points, labels, weights, torch.cat([targets, text], dim=1), self.kernel_ridge)
        (of_labels, of_text), (_, fitted_text) = fit.coefficients.chunk(2, dim=1), fit.moments.chunk(2, dim=1)

        # The generalised least-squares weight of the text, from what the kernel leaves of it.
        agreement = (weights @ (text * targets)).double().sum() - (of_labels * fitted_text).sum()
        spread = (weights @ text.square()).double().sum() - (of_text * fitted_text).sum()
        trust = (agreement / spread.clamp(min=_TINY)).clamp(min=0)
        trusts = [trust]  # and then any weight of the prior
        if self.kernel_prior:
            shots_a_class = len(shots.labels) / has_shots.sum()
            trusts.append(self.kernel_prior * _skill(logits, labels, weights, has_shots) ** 2 / shots_a_class)
        found = {"metric": torch.block_diag(*metrics), "origin": origin, "centres": fit.centres, "offsets": offsets}
        found |= {"of_labels": of_labels, "of_text": of_text, "trust": torch.stack(trusts)}
        # A close fit follows the classes' sizes whatever the weights, so the logits are adjusted for those.
        found["bias"] = -shots.class_sizes.clamp(min=1).log()
        return super().fit(shots) | {name: tensor.float() for name, tensor in found.items()}

    def scores(self, scored: Scored) -> Tensor:
        from pretune.backbone.compute import product
        from pretune.features.kernel import gaussian

        fitted, known = self.fitted, self.knows(scored)
        places, trust, prior = scored.trained, self.kernel_text * fitted["trust"][0], fitted["trust"][1:].sum()
        coefficients = self.head_strength * fitted["of_labels"] - trust * fitted["of_text"]
        points = product(self.joined(scored.image, scored.further) - fitted["origin"], fitted["metric"])
        corrections = product(gaussian(points, fitted["centres"]), coefficients[:, places])
        text = scored.logits - fitted["offsets"][places]
        own = _SCALE * (trust * text + corrections) + fitted["bias"][places]
        return scored.redivided(known, own + prior * scored.logits)


def _among(classes: Tensor, logits: Tensor) -> Tensor:
    """Take out of each row what all these classes share, and blank the others."""
    return (logits - (logits @ classes.float() / classes.sum())[:, None]) * classes


def _skill(logits: Tensor, labels: Tensor, weights: Tensor, classes: Tensor) -> Tensor:
    is_right = logits.where(classes, -torch.inf).argmax(dim=1) == labels
    accuracy, chance = (weights * is_right).sum() / weights.sum(), 1 / classes.sum()
    return ((accuracy - chance) / (1 - chance).clamp(min=_TINY)).clamp(min=0)
