"""Heads and blending: their formulas, how they treat unseen names, and the choices that cost no trial."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

import pretune
from pretune.config.request import load_definition
from pretune.errors import InputError
from pretune.features.needs import without_variant
from pretune.model.prompt import Prompt
from pretune.observer import Observer
from pretune.parts.core.arguments import Scored, Shots, Towers
from pretune.parts.core.part import Parts
from pretune.parts.core.registry import BUILT_IN
from pretune.search.preparation import Inputs
from pretune.training.choosing import choose
from pretune.training.group import TrainerGroup

HEADS = [part.name for part in BUILT_IN.parts if part.family == "head"]
TEMPLATE, WIDTH, SCALE = "a {}", 12, 100.0


def units(*shape):
    return functional.normalize(torch.randn(*shape, WIDTH), dim=-1)


@pytest.fixture
def world():
    """Three classes with 4 views of 10 shots, two unseen ones, and 7 images to score."""
    torch.manual_seed(0)
    centres, labels = units(5), torch.arange(3).repeat(10)
    features = functional.normalize(centres[labels] + 0.8 * units(4, 30), dim=-1)
    text, image = 9 * functional.normalize(centres + units(5), dim=-1), units(7)
    shots = Shots(features, labels, labels.bincount(), SCALE, {TEMPLATE: text[:3]})
    logits = SCALE * image @ functional.normalize(text, dim=-1).T
    return shots, Scored(logits, image, SCALE, torch.tensor([0, 1, 2, -1, -1]), {TEMPLATE: text}, image)


def fitted(shots, **given):
    params = BUILT_IN.configure({"method": "coop", "template": TEMPLATE} | given)
    [part] = BUILT_IN.parts_of(params).for_inference()
    part.fitted = part.fit(shots)
    return part


def assert_same_probabilities(ours, theirs, tolerance=1e-3):
    ours, theirs = (torch.as_tensor(each).double().log_softmax(dim=1) for each in (ours, theirs))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def rows_of(shots):
    rows, labels = shots.rows()
    return rows.double().numpy(), labels.numpy()


def discriminant(x, means, precision):
    return x @ precision @ means.T - np.einsum("ci,ij,cj->c", means, precision, means) / 2


def test_gda_is_the_published_formula(world):
    (shots, scored), (x, y) = world, rows_of(world[0])
    means = np.stack([x[y == label].mean(axis=0) for label in range(3)])
    covariance = np.cov((x - means[y]).T)
    precision = WIDTH * np.linalg.pinv((len(x) - 1) * covariance + np.trace(covariance) * np.eye(WIDTH))
    expected = scored.logits[:, :3] + 3 * torch.tensor(discriminant(scored.image.numpy(), means, precision))
    assert_same_probabilities(fitted(shots, head="gda", head_strength=3).scores(scored)[:, :3], expected)


def test_gda_without_shrinkage_is_scikit_learns_discriminant(world):
    shots, scored = world
    theirs = LinearDiscriminantAnalysis(solver="lsqr").fit(*rows_of(shots)).decision_function(scored.image)
    ours = fitted(shots, head="gda", gda_shrinkage=False).head_logits(scored.image, SCALE)
    assert_same_probabilities(ours, theirs * 39 / 40)  # their covariance divides by a class's 40 rows, not by 39


def test_gda_models_unseen_classes_on_the_shots_nearest_to_their_names(world):
    (shots, scored), (x, _) = world, rows_of(world[0])
    means, precisions = [], []
    for t in functional.normalize(scored.frozen_text[TEMPLATE][3:], dim=-1).double().numpy():
        nearest = x[np.argsort(-x @ t)[:64]]
        means.append((nearest.sum(axis=0) + 16 * t) / 80)
        covariance = (nearest - t).T @ (nearest - t) / 63
        precisions.append(WIDTH * np.linalg.pinv(63 * covariance + np.trace(covariance) * np.eye(WIDTH)))
    own = discriminant(scored.image.numpy(), np.stack(means), np.mean(precisions, axis=0))
    for given, strength in (({}, 0.1), ({"gda_unseen_strength": "same"}, 10)):
        part = fitted(shots, head="gda", gda_unseen=True, head_strength=10, **given)
        assert_same_probabilities(part.scores(scored)[:, 3:], scored.logits[:, 3:] + strength * torch.tensor(own))

    swapped = replace(scored, frozen_text={TEMPLATE: scored.frozen_text[TEMPLATE][[0, 1, 2, 4, 3]]})
    assert_same_probabilities(part.scores(swapped)[:, 3:], scored.logits[:, 3:] + 10 * torch.tensor(own).flip(1))


def test_gda_refuses_shots_without_any_spread(world):
    shots = replace(world[0], features=world[0].features[:1, :3], labels=torch.arange(3), class_sizes=torch.ones(3))
    with pytest.raises(InputError, match="Raise shots"):
        fitted(shots, head="gda")


def test_tip_adapter_is_the_published_formula(world):
    shots, scored = world
    keys = functional.normalize(shots.features.sum(dim=0), dim=-1)
    votes = torch.exp(-4 * (1 - scored.image @ keys.T)) @ functional.one_hot(shots.labels).float()
    part = fitted(shots, head="tip_adapter", head_strength=2, tip_sharpness=4)
    assert_same_probabilities(part.scores(scored)[:, :3], scored.logits[:, :3] + 2 * votes)


def test_the_linear_head_is_scikit_learns_logistic_regression(world):
    shots, scored = world
    theirs = LogisticRegression(C=1 / (0.01 * 120), tol=1e-8).fit(*rows_of(shots)).decision_function(scored.image)
    ours = fitted(shots, head="linear", linear_penalty=0.01).head_logits(scored.image, SCALE)
    assert_same_probabilities(ours, theirs, 1e-2)


def test_clap_ends_at_the_minimum_of_its_published_loss(world):
    shots = replace(world[0], scale=10.0)
    (rows, labels), text = shots.rows(), shots.frozen_text[TEMPLATE]

    def logits(prototypes):
        return 10 * rows @ functional.normalize(prototypes, dim=-1).T

    holds = torch.stack([logits(text).softmax(dim=1)[labels == label, label].mean() for label in range(3)])

    def slope(prototypes):
        prototypes = prototypes.clone().requires_grad_()
        penalty = (holds * (prototypes - text).square().sum(dim=1)).mean()
        return torch.autograd.grad(functional.cross_entropy(logits(prototypes), labels) + penalty, prototypes)[0].norm()

    assert slope(fitted(shots, head="clap").fitted["prototypes"]) < 0.01 * slope(text)


@pytest.mark.parametrize("head", ["gda", "tip_adapter", "linear"])
def test_a_class_gains_nothing_from_having_each_shot_twice(world, head):
    shots, scored = world
    rows = torch.cat([torch.arange(30), (shots.labels == 0).nonzero()[:, 0]])
    doubled = Shots(shots.features[:, rows], shots.labels[rows], shots.labels[rows].bincount(), SCALE, {})
    given = {"head": head, "gda_shrinkage": False, "linear_penalty": 0.01}
    once, twice = (fitted(each, **given).head_logits(scored.image, SCALE) for each in (shots, doubled))
    assert_same_probabilities(once, twice * (once.std() / twice.std()), 0.2)


def test_depts_loss_rates_and_scores_are_the_published_ones(make_trainer):
    trainer = make_trainer(method="dept", lr=0.01)
    trainer.advance(validate=False)
    trainer.advance(validate=False)
    assert [group["lr"] for group in trainer.optimizer.param_groups] == pytest.approx([0.01, 0.065])
    assert [len(group["params"]) for group in trainer.optimizer.param_groups] == [1, 6]

    shots, labels = trainer.task.train.views[0], torch.tensor(trainer.task.train.labels)
    scorer, head = trainer.evaluator.scorer(with_new=False), trainer.model.head
    image, text = torch.tensor(shots.features), scorer.shared_text.detach()
    similarity = scorer.towers.text.logit_scale * image @ text.T
    of_images = head.linear(10 * image * head.image.scale + head.image.shift)
    of_text = head.linear(10 * text[labels] * head.text.scale + head.text.shift)
    assert_same_probabilities(next(scorer.logits(shots)), 0.3 * similarity + 0.7 * of_images.detach())

    teacher = torch.tensor(trainer.task.texts["a picture of {}.",])
    loss = 0.3 * functional.cross_entropy(similarity, labels) + 2 * (1 - (text * teacher).sum(dim=1).mean())
    loss += 0.7 * functional.cross_entropy(torch.cat([of_images, of_text]), labels.repeat(2))
    torch.testing.assert_close(trainer.step(shots, labels), loss.detach())


def test_blending_is_apart_for_trained_and_unseen_names(world):
    shots, scored = world
    frozen, learned = scored.logits, 5 * torch.randn(7, 5)
    blended = fitted(shots, blend=True, blend_trained=0.2, blend_unseen=0.9).scores(replace(scored, logits=learned))
    assert_same_probabilities(blended[:, :3], (0.8 * learned + 0.2 * frozen)[:, :3])
    between = (0.1 * learned + 0.9 * frozen).softmax(dim=1)
    torch.testing.assert_close(blended.softmax(dim=1)[:, 3:], between[:, 3:])


@pytest.mark.parametrize("head", HEADS)
def test_a_head_takes_no_probability_from_unseen_names_in_any_list(make_trainer, clip, head):
    trainer = make_trainer(method="coop", head=head, head_strength=1.0)
    trainer.advance(validate=False)
    prompt, images, towers = trainer.prompt(), trainer.task.test.views[0], Towers(clip.text, clip.image)
    whole = next(prompt.scorer(tiny.CLASSES, towers).logits(images))

    scorer = prompt.scorer(["fox", "Sea or Lake", "dog", "cat"], towers)
    with_head, without = next(scorer.logits(images)), next(scorer.scored(images)).logits
    torch.testing.assert_close(with_head.softmax(dim=1)[:, [0, 2]], without.softmax(dim=1)[:, [0, 2]])
    assert (with_head - without).abs().max() > 0.1
    assert_same_probabilities(with_head[:, [1, 3]], whole[:, [2, 0]])

    scorer = prompt.scorer(["fox", "dog"], towers)
    assert torch.equal(next(scorer.logits(images)), next(scorer.scored(images)).logits)


@pytest.mark.parametrize("head", ["gda", "tip_adapter", "linear", "clap"])
def test_a_base_class_without_shots_counts_as_unseen(world, head):
    shots, scored = world
    kept = shots.labels < 2
    shots = replace(shots, features=shots.features[:, kept], labels=shots.labels[kept])
    logits = fitted(replace(shots, class_sizes=shots.labels.bincount(minlength=3)), head=head).scores(scored)
    torch.testing.assert_close(logits.softmax(dim=1)[:, 2:], scored.logits.softmax(dim=1)[:, 2:])


@pytest.mark.parametrize("method", ["gda", "tip_adapter", "clap"])
def test_a_preset_without_epochs_learns_the_colours_and_its_file_gives_the_same_scores(
    clip_name, images, tmp_path, method
):
    overrides = {"data": images, "backbone": clip_name, "views": 3, "method": method}
    zero_shot = pretune.run_training(overrides=overrides | {"method": "zeroshot"}, out=tmp_path / "zero-shot")
    run = pretune.run_training(overrides=overrides, out=tmp_path / method)
    assert (run.epochs, run.views) == (0, 3)
    assert run.test.base > zero_shot.test.base + 15
    assessment = pretune.load_prompt(run.prompt).evaluate(images)
    assert (assessment.test, assessment.accuracy) == (run.test, run.test.all)
    assert [each.trained for each in assessment.classes] == [True] * 3 + [False] * 3
    assert Prompt.load(run.prompt).params == without_variant(run.params) | run.chosen


def test_a_prompt_that_lacks_a_fitted_tensor_is_refused(make_trainer, clip):
    prompt = make_trainer(method="gda").prompt()
    del prompt.tensors["head.fitted.bias"]
    with pytest.raises(InputError, match=r"head\.fitted\.bias"):
        prompt.scorer(tiny.CLASSES, Towers(clip.text, clip.image))


def test_a_head_is_fitted_anew_when_the_image_features_change(deep_clip, make_trainer):
    watched, alone = (make_trainer(deep_clip, vision="independent", head="gda") for _ in range(2))
    first = watched.advance() and watched.prompt().tensors["head.fitted.weight"]
    watched.advance()
    alone.advance(validate=False)
    alone.advance()
    torch.testing.assert_close(watched.prompt().tensors, alone.prompt().tensors, atol=0, rtol=0)
    assert not torch.equal(first, watched.prompt().tensors["head.fitted.weight"])


@pytest.fixture(scope="module")
def train(clip_name, ten):
    """Return a function from settings to the product of one run, on a task that it may alter."""

    def train(alter=lambda task: task, **given):
        definition = load_definition(
            None, {"data": ten, "backbone": clip_name, "method": "coop", "epochs": 3, "views": 2} | given
        )
        inputs, draw = Inputs(definition, Observer()).first, definition.settings.draws[0]
        tasks = {"ten": alter(inputs.tasks([draw])[draw]["ten"])}
        fold_seed = 1 if definition.settings.select_on == "base_folds" else None
        group = TrainerGroup(
            definition.registry.configure(definition.space.fixed), tasks, inputs.backbone.text, 1, fold_seed=fold_seed
        )
        while not group.finished:
            group.advance()
        return group.results()["ten"]

    return train


def test_auto_is_the_best_of_the_fixed_values_on_validation_images(train):
    given = {"head": "gda", "blend": True, "blend_trained": 0, "lr": 0.05}
    auto = train(**given)
    strengths = [train(**given, head_strength=each).val.base for each in (1e-4, 0.1, 100)]
    assert auto.val.base >= max(strengths) > min(strengths)
    repeated = train(**given | auto.chosen)
    assert (repeated.val, repeated.test, repeated.chosen) == (auto.val, auto.test, {})


def test_each_half_chooses_its_own_share(world):
    """The learned logits are right about the trained classes alone, and the frozen ones about the others alone."""
    text, labels = torch.eye(WIDTH)[:4], torch.arange(4)
    image, learned = text[[1, 0, 2, 3]], 500 * torch.eye(4)[[0, 1, 3, 2]]
    scored = Scored(learned, image, SCALE, torch.tensor([0, 1, -1, -1]), {TEMPLATE: text}, image)
    parts = Parts([fitted(world[0], blend=True)])
    parts[0].chosen["blend_trained"] = 1
    choose(parts, [scored], labels, range(2), unseen=False)
    assert parts.chosen() == {"blend_trained": 0, "blend_unseen": 0.5}
    choose(parts, [scored], labels, range(2, 4), unseen=True)
    assert parts.chosen() == {"blend_trained": 0, "blend_unseen": 1}


def with_other_new_classes(task):
    """Rename the new classes, and scramble any validation images of theirs and all the test images."""
    [val], [test], generator = task.val.views, task.test.views, np.random.default_rng(0)
    features, is_new = val.features.copy(), task.val.labels >= task.classes.base_count
    features[is_new] = generator.permutation(features[is_new])
    names = [*task.classes.base, "a", "b", "c", "d", "e"]
    return replace(
        task,
        classes=replace(task.classes, names=names),
        val=replace(task.val, views=[replace(val, features=features)]),
        test=replace(task.test, views=[replace(test, features=generator.permutation(test.features))]),
    )


@pytest.mark.parametrize("select_on", ["base", "base_folds"])
def test_no_image_or_name_of_a_new_class_reaches_a_choice(train, select_on):
    given = {"head": "gda", "gda_unseen": True, "blend": True, "lr": 0.05, "select_on": select_on}
    plain, altered = train(**given), train(with_other_new_classes, **given)
    assert (plain.chosen, plain.val, plain.objective) == (altered.chosen, altered.val, altered.objective)
    assert plain.test != altered.test
    assert (plain.val.all is None, plain.test.all is None) == (select_on == "base", False)
    assert select_on != "base" or plain.chosen["blend_unseen"] == 0.5


def test_under_val_the_new_classes_do_reach_the_choice(train):
    given = {"blend": True, "lr": 0.05}
    assert train(**given).objective != train(with_other_new_classes, **given).objective


def test_a_preset_fixes_the_strength_of_its_own_head_alone():
    strengths = [BUILT_IN.configure({"method": "dept", "head": head})["head_strength"] for head in ("dept", "gda")]
    assert strengths == [0.7, "auto"]


def test_classes_with_one_name_keep_their_own_rows_of_the_head(clip_name, images, tmp_path):
    overrides = {"data": images, "backbone": clip_name, "method": "gda", "views": 2, "head_strength": 1000}
    alike = dict.fromkeys(["sea or lake", "dog"], "cat")
    plain = pretune.run_training(overrides=overrides, out=tmp_path / "plain")
    renamed = pretune.run_training(overrides=overrides | {"class_names": alike}, out=tmp_path / "renamed")
    assert renamed.test.base == plain.test.base > 70
    with pytest.warns(UserWarning, match="tokenise alike"):
        assert pretune.load_prompt(renamed.prompt).evaluate(images).test == renamed.test


def test_gda_on_one_view_of_one_shot_is_refused_before_any_image_is_encoded(clip_name, images):
    definition = load_definition(
        None, {"data": images, "backbone": clip_name, "method": "gda", "shots": 1, "augment": "none"}
    )
    with pytest.raises(InputError, match="head: gda needs some class with 2 shots or views"):
        Inputs(definition, Observer())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method": "gda", "head": "dept"}, "dept is trained, and method: gda has no epochs"),
        ({"method": "clap", "head_strength": 2}, "for clap it is a share"),
        ({"method": "zeroshot", "head": "gda"}, "it needs a method other than zeroshot"),
        ({"method": "tcp"}, "tcp_layer: 9 is beyond the text tower's 2 layers"),
        ({"blend": True, "blend_unseen": 1.5}, "at most 1, or auto"),
        ({"blend": True, "blend_unseen": {"low": "auto", "high": 1}}, "ends of a range must be numbers"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_any_training(clip_name, images, tmp_path, given, message):
    (tmp_path / "config.yaml").write_text(f"parameters: {given}")
    with pytest.raises(InputError, match=message):
        pretune.run_training(tmp_path / "config.yaml", overrides={"data": images, "backbone": clip_name})


def with_text(world, order=(0, 1, 2)):
    """Return it with the text that the kernel head reads, and with the classes' names in this order."""
    shots, scored = world
    text = functional.normalize(shots.frozen_text[TEMPLATE], dim=-1)[[*order]]
    return replace(shots, text=text), replace(scored.cut(slice(None), slice(3)), logits=SCALE * scored.image @ text.T)


def test_the_kernel_head_is_kernel_ridge_regression_on_what_the_text_leaves(world):
    shots, scored = with_text(world)
    head = fitted(shots, head="kernel", kernel_text=0.4)
    (rows, labels), trust = shots.rows(), 0.4 * head.fitted["trust"]
    points, queries = ((each - head.fitted["origin"]) @ head.fitted["metric"] for each in (rows, scored.image))
    assert torch.cdist(points, points).square().mean() == pytest.approx(1, abs=1e-3)
    offsets = (SCALE * rows @ shots.text.T).mean(dim=0)
    left = functional.one_hot(labels) - trust * (SCALE * rows @ shots.text.T - offsets)
    ridge = KernelRidge(alpha=0.25 * len(shots.features), kernel="rbf", gamma=1).fit(points, left)
    expected = 12 * (trust * (scored.logits - offsets) + torch.tensor(ridge.predict(queries)))
    assert trust > 0
    torch.testing.assert_close(head.scores(scored).softmax(1), expected.float().softmax(1), atol=2e-3, rtol=0)


def test_the_kernel_head_ignores_names_that_mislead_and_fits_more_rows_than_it_has_centres(world, monkeypatch):
    shots, scored = with_text(world, order=(1, 2, 0))
    assert fitted(shots, head="kernel").fitted["trust"] == 0
    whole = fitted(shots, head="kernel").scores(scored).softmax(1)
    monkeypatch.setattr("pretune.features.kernel._MOST_EXACT", 100)
    monkeypatch.setattr("pretune.features.kernel._CENTRES", 100)
    monkeypatch.setattr("pretune.features.kernel._AT_ONCE", 50)
    head = fitted(shots, head="kernel")
    assert len(head.fitted["centres"]) == pytest.approx(100, abs=2)
    torch.testing.assert_close(head.scores(scored).softmax(1), whole, atol=0.15, rtol=0)
