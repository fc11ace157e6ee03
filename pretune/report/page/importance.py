"""How much of the trials' order each parameter explains, and whether chance would explain as much.

This is an analysis of variance on ranks, with main effects only. Ranks let pruned trials count, although their scores
are from earlier epochs. Fitting all parameters together keeps an idle one from taking credit for a good one that TPE
came to propose along with it. Optuna's evaluators give shares that add up to 1 even for pure noise.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtrc

from pretune.config.space import Choice, Dimension
from pretune.kinds import Value

Floats = NDArray[np.float64]

_SPARE_TRIALS = 6
_FALSE_ALARMS = 0.05


@dataclass(frozen=True)
class Importance:
    """How much one parameter matters, and whether chance could account for that."""

    share: float
    """Of the ranks' variance, in percent: what only this parameter explains, less what chance would."""
    within_noise: bool


class VarianceAnalysis:
    """A fit of the trials' ranks to their parameters, which rates each by what is lost without it."""

    def __init__(self, searched: Mapping[str, Dimension], trials: Sequence[Mapping[str, Value]]) -> None:
        self._count = len(trials)
        self._terms = {name: _terms(each, [trial.get(name) for trial in trials]) for name, each in searched.items()}

    @property
    def trials_needed(self) -> int:
        return 1 + sum(terms.shape[1] for terms in self._terms.values()) + _SPARE_TRIALS

    def importances(self, ranks: Floats) -> dict[str, Importance]:
        """Leave out the parameters that never varied, or never apart from the others."""
        total = float(np.square(ranks - ranks.mean()).sum())
        unexplained, used = self._fit(ranks)
        spare, found = self._count - used, {}
        noise = max(unexplained / spare, 1e-9)
        for name in self._terms:
            without, fewer = self._fit(ranks, name)
            if freedom := used - fewer:
                gain = max(0.0, without - unexplained)
                chance = float(fdtrc(freedom, spare, gain / freedom / noise))
                share = 100 * max(0.0, gain - freedom * noise) / total if total else 0.0
                found[name] = Importance(share, chance * len(self._terms) > _FALSE_ALARMS)
        return dict(sorted(found.items(), key=lambda item: -item[1].share))

    def _fit(self, ranks: Floats, without: str | None = None) -> tuple[float, int]:
        kept = (terms for name, terms in self._terms.items() if name != without)
        design = np.hstack([np.ones((self._count, 1)), *kept])
        weights, _, used, _ = np.linalg.lstsq(design, ranks, rcond=1e-9)
        return float(np.square(ranks - design @ weights).sum()), int(used)


def _terms(dimension: Dimension, values: list[Value | None]) -> Floats:
    """Centre them among the trials that have the parameter, so that whether it applies is credited to its parent."""
    applies, present = np.array([value is not None for value in values]), [each for each in values if each is not None]
    distinct = [*dict.fromkeys(present)]
    if len(distinct) < 2:
        return np.zeros((len(values), 0))
    if isinstance(dimension, Choice):
        columns = np.array([[value == level for level in distinct[1:]] for value in present], float)
    else:
        place = np.log(np.array(present, float)) if dimension.log else np.array(present, float)
        # Quadratic at the least, since a range's best value usually lies inside it.
        degree = min(len(distinct) - 1, 2 if len(present) < 60 else 4)
        columns = np.vander((place - place.mean()) / place.std(), degree + 1).astype(float)[:, :-1]
    terms = np.zeros((len(values), columns.shape[1]))
    terms[applies] = columns - columns.mean(axis=0)
    return terms
