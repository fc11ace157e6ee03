"""Scoring an ensemble, which is a run whose members other runs have trained."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from pretune.backbone.text_tower import TextTower
from pretune.features.images import Images
from pretune.model.ensemble import Ensemble
from pretune.model.prompt import Prompt
from pretune.parts.core.arguments import Towers
from pretune.parts.core.registry import Registry
from pretune.results import Balanced, FullResult, Predictions
from pretune.training.evaluator import Evaluation, cost_of, evaluate, on_base_alone
from pretune.training.task import Split, Task


def averaged_result(members: Sequence[tuple[Prompt, Task]], tower: TextTower, registry: Registry) -> FullResult:
    """Each member comes with the task that has the forms which it reads. All have the same images to be scored on.

    What the members trained and saw is left for the caller to count.
    """
    prompts, tasks = zip(*members, strict=True)
    prompt, task = Prompt.joined(prompts), _in_every_form(tasks)
    classes = task.classes
    ensemble = Ensemble.of(
        prompt, classes.names, Towers(tower, task.image_tower, task.frames, task.further_widths), registry
    )

    def evaluated(split: Split) -> Evaluation:
        batches = [logits.cpu() for logits in ensemble.logits(split.views[0])] or [torch.empty(0, len(classes.names))]
        return evaluate(torch.cat(batches), torch.tensor(split.labels), classes.base_count)

    is_blind = bool(classes.new) and task.validation.is_blind_to_new
    val, test = evaluated(task.val.below(classes.base_count) if is_blind else task.val), evaluated(task.test)
    val = on_base_alone(val, ensemble.members, task) if is_blind else val
    objective = val.objective(task.objective)
    assert val.balanced is not None
    balanced = Balanced(val.balanced, test.balanced)
    among_all = np.array(test.among_all.predicted) if test.among_all and task.objective == "all" else None
    return FullResult(
        val.score,
        test.score,
        objective,
        trainable_parameters=0,
        views=0,
        balanced=None if classes.new else balanced,
        provenance=tower.compute.stamp(task.provenance),
        cost=cost_of(ensemble, task),
        prompt=prompt.to_bytes(),
        tested=Predictions(np.array(test.predicted), among_all) if test.predicted else None,
    )


def _in_every_form(tasks: Sequence[Task]) -> Task:
    def merged(splits: list[Split]) -> Split:
        forms = {form: arrays for split in splits for form, arrays in split.views[0].forms.items()}
        return Split([Images.of_forms(forms)], splits[0].labels)

    departures = [*dict.fromkeys(each for task in tasks for each in task.provenance.departures)]
    return replace(
        tasks[0],
        val=merged([task.val for task in tasks]),
        test=merged([task.test for task in tasks]),
        image_tower=next((task.image_tower for task in tasks if task.image_tower), None),
        further_costs={key: cost for task in tasks for key, cost in task.further_costs.items()},
        provenance=replace(tasks[0].provenance, departures=departures),
    )
