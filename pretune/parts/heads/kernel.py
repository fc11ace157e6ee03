"""This is kernel ridge regression on what the text gets wrong, after ProKeR (Bendou et al., 2025).

A trained class's logit is 12 (t z + *a* r(x) - t q(x)) - log n. Here r and q are kernel ridge regressions on the shots,
of the labels and of z. The class's mean z over all the shots is first taken out of z, and n is the class's number of
shots.

The head estimates t, the weight of the text, from the shots by least squares, and `kernel_text` scales it. So good
class names help most where shots are few, and meaningless ones do no harm. The Gaussian kernel measures distance after
evening out the coordinates and damping what varies within classes.

Each fitted view of each shot is a centre of the kernel. If there are more than 4,096, only that many are. The prompt
file holds the centres, at 2 kB each on CLIP ViT-B/16.
"""

from pretune.kinds import Real
from pretune.parts.core.arguments import Scored, Shots
from pretune.parts.core.lazy import Tensor, functional, torch
from pretune.parts.core.parameter import Parameter
from pretune.parts.heads import Head

# The regression's targets are 0 and 1, and so many times its outputs make logits.
_SCALE = 12
# With more rows than this, only so many are centres (Nyström's method). All of them are still fitted.
_MOST_CENTRES = 4096
_AT_ONCE = 4096
_JITTER = 1e-8
# Spreads are shrunk as if so many more shots had had the mean one: in each coordinate, and then in each direction.
_COORDINATE_SHOTS, _DIRECTION_SHOTS_A_WIDTH = 4, 5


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

    def fit(self, shots: Shots) -> dict[str, Tensor]:
        assert shots.text is not None
        rows, labels = shots.rows()
        rows, has_shots = rows.double(), shots.class_sizes > 0
        # Every class weighs alike, and a shot's views together weigh as one shot.
        weights = len(shots.labels) / has_shots.sum() / labels.bincount()[labels].double()
        origin = rows.mean(dim=0)
        metric = self.kernel_sharpness**0.5 * _metric(rows - origin, labels, len(shots.labels))
        points = (rows - origin) @ metric
        centres = points[torch.randperm(len(points))[:_MOST_CENTRES].sort().values]

        text = shots.scale * rows @ shots.text.double().T
        offsets = weights @ text / weights.sum()
        hits = functional.one_hot(labels, len(has_shots)).double()
        targets, text = (_among(has_shots, each) for each in (hits, text - offsets))
        of_labels, of_text = _solve(points, centres, weights, torch.cat([targets, text], 1), self.kernel_ridge).chunk(
            2, 1
        )

        # The generalised least-squares weight of the text, from what the kernel leaves of it.
        left = weights[:, None] * (text - _applied(points, centres, of_text))
        trust = ((left * targets).sum() / (left * text).sum().clamp(min=_JITTER)).clamp(min=0)
        found = {"metric": metric, "origin": origin, "centres": centres, "of_labels": of_labels, "of_text": of_text}
        # A close fit follows the classes' sizes whatever the weights, so the logits are adjusted for those.
        found |= {"offsets": offsets, "trust": trust[None], "bias": -shots.class_sizes.clamp(min=1).log()}
        return super().fit(shots) | {name: tensor.float() for name, tensor in found.items()}

    def scores(self, scored: Scored) -> Tensor:
        fitted, known = self.fitted, self.knows(scored)
        places, trust = scored.trained, self.kernel_text * fitted["trust"]
        coefficients = self.head_strength * fitted["of_labels"] - trust * fitted["of_text"]
        points = (scored.image - fitted["origin"]) @ fitted["metric"]
        corrections = _kernel(points, fitted["centres"]) @ coefficients[:, places]
        text = scored.logits - fitted["offsets"][places]
        return scored.redivided(known, _SCALE * (trust * text + corrections) + fitted["bias"][places])


def _metric(centred: Tensor, labels: Tensor, shots: int) -> Tensor:
    """Return a map that evens out the coordinates and damps what varies within classes. Two rows end about 1 apart."""
    variances, width = centred.square().mean(dim=0), centred.shape[1]
    scales = (variances + _COORDINATE_SHOTS / shots * variances.mean() + _JITTER**2).rsqrt()
    even, counts = centred * scales, labels.bincount().clamp(min=1)
    means = even.new_zeros(len(counts), width).index_add(0, labels, even) / counts[:, None]
    within = even - means[labels]
    spreads, directions = torch.linalg.eigh(within.T @ within / len(within))
    floor = _DIRECTION_SHOTS_A_WIDTH * width / shots * spreads.mean() + _JITTER
    metric: Tensor = scales[:, None] * (directions * (1 + spreads / floor).rsqrt()) @ directions.T
    mean_square_distance = 2 * (centred @ metric).square().sum(dim=1).mean()
    return metric / mean_square_distance.clamp(min=_JITTER).sqrt()


def _among(classes: Tensor, logits: Tensor) -> Tensor:
    """Take out of each row what all these classes share, and blank the others."""
    return (logits - logits[:, classes].mean(dim=1, keepdim=True)) * classes


def _kernel(points: Tensor, centres: Tensor) -> Tensor:
    squares = (points * points).sum(dim=1, keepdim=True) + (centres * centres).sum(dim=1)
    return torch.exp(2 * points @ centres.T - squares)


def _applied(points: Tensor, centres: Tensor, coefficients: Tensor) -> Tensor:
    return torch.cat([_kernel(some, centres) @ coefficients for some in points.split(_AT_ONCE)])


def _solve(points: Tensor, centres: Tensor, weights: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """Return each centre's coefficients, for each column of targets."""
    left = ridge * _kernel(centres, centres)
    left.diagonal().add_(_JITTER * len(centres))
    right = targets.new_zeros(len(centres), targets.shape[1])
    for some, its_weights, its_targets in zip(
        *(each.split(_AT_ONCE) for each in (points, weights, targets)), strict=True
    ):
        kernel = _kernel(some, centres)
        weighted = kernel.T * its_weights
        left += weighted @ kernel
        right += weighted @ its_targets
    return torch.cholesky_solve(right, torch.linalg.cholesky(left))
