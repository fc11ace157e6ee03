"""Among many close candidates the top one is mostly lucky. So a classifier's first trial stands until it is beaten."""

import math
from dataclasses import replace

import numpy as np

from pretune.runs.decision.intervals import Z_95, contributions
from pretune.runs.folder import SearchFolder
from pretune.runs.records import Listing, Record, ranked


def standing_trial(records: list[Record], folder: SearchFolder, listings: dict[str, Listing]) -> Record | None:
    """Return the best trial whose cross-validated lead over the first is more than noise, or else the first."""
    trials = ranked(records)
    first = min(trials, key=lambda trial: trial.number, default=None)
    return first and next(trial for trial in trials if trial is first or _leads(trial, first, folder, listings))


def _pool_of(listing: Listing) -> Listing:
    """Return it as if its cross-validated images were the ones that are scored."""
    return replace(listing, images=listing.pool, labels=listing.pool_labels, groups=listing.pool_groups)


def _leads(trial: Record, first: Record, folder: SearchFolder, listings: dict[str, Listing]) -> bool:
    lead, variance = 0.0, 0.0
    for name, listing in listings.items():
        pool = _pool_of(listing)
        ours, theirs = (folder.held_out(run, name).predicted[: len(pool.labels)].astype(int) for run in (trial, first))
        differences = contributions(ours, pool) - contributions(theirs, pool)
        lead += differences.sum()
        # As in McNemar's test, which a few groups cannot make certain.
        variance += (np.bincount(pool.test_groups, differences) ** 2).sum()
    return lead > Z_95 * math.sqrt(variance)
