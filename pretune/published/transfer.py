"""A grid's prompts on data that they were not trained on."""

from collections.abc import Iterator

from pretune.backbone.compute import best_compute
from pretune.config.definition import Definition
from pretune.data.provenance import Provenance
from pretune.data.sources import dataset_names
from pretune.errors import cause_of
from pretune.inference.assessment import assess, select_test_images
from pretune.inference.classifier import Classifier
from pretune.inference.locating import load_saved
from pretune.inference.settings import evaluation_definition
from pretune.observer import Observer
from pretune.search.results import RunResult
from pretune.tracking.store import connect, without_password


class Transfer:
    """Scores prompts on target data sets that they were not trained on."""

    def __init__(self, targets: list[str], definition: Definition, tracking_uri: str, observer: Observer) -> None:
        self._targets = dict(zip(dataset_names(targets), targets, strict=True))
        self._settings, self._uri, self._observer = definition.settings, tracking_uri, observer
        self._registry = definition.registry
        self.provenances: dict[str, Provenance] = {}

    def accuracies(self, runs: list[RunResult]) -> Iterator[dict[str, float]]:
        """Yield each run's accuracy on each target, among all that target's classes, and add it to its MLflow run."""
        kept = {"test_shots": self._settings.test_shots, "skip_broken": self._settings.skip_broken}
        compute = best_compute(self._settings.precisions, gpu=self._settings.may_use_gpu)
        prompts = [load_saved(run.prompt or "") for run in runs]
        selections = {  # the prompts share their class names, which is all that a selection reads of one
            name: select_test_images(prompt, evaluation_definition(target, kept), self._observer, all_images=False)
            for prompt in prompts[:1]
            for name, target in self._targets.items()
        }
        for done, (run, prompt) in enumerate(zip(runs, prompts, strict=True), 1):
            self._observer.stage(f"Scoring prompt {done} of {len(runs)} on the targets")
            backbone = run.params.get("backbone", self._settings.backbone)
            classifier = Classifier(prompt, backbone, self._observer, compute, self._registry)
            found = {name: assess(classifier, selection) for name, selection in selections.items()}
            self.provenances = {name: each.provenance for name, each in found.items()}
            yield self._logged(run, {name: each.accuracy for name, each in found.items()})

    def _logged(self, run: RunResult, accuracies: dict[str, float]) -> dict[str, float]:
        try:
            for name, accuracy in accuracies.items() if run.run_id else ():
                connect(self._uri).client.log_metric(run.run_id or "", f"target/{name}", accuracy)
        except Exception as error:  # whatever MLflow raises, the table must still reach the user
            self._observer.note(f"MLflow failed ({without_password(cause_of(error))}). The same command tries again.")
        return accuracies
