"""Which images are asked about, and what is claimed of the accuracy, on features whose classes are known."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from pretune.data.dataset import CHOSEN, RANDOM
from pretune.features.kernel import gaussian
from pretune.labelling import advice as module
from pretune.labelling.advice import UNANSWERED, WITHOUT_CLASS, Advice, Encoded, Guesser
from pretune.labelling.herding import herded
from pretune.labelling.suggestion import labelling_definition
from pretune.parts.core.arguments import Pool
from pretune.parts.core.registry import BUILT_IN

PARAMS = BUILT_IN.configure(labelling_definition({}).space.fixed)


def folder(sizes, spread=0.1, groups=None):
    """Return advice on clusters whose names say nothing, and their true labels."""
    generator = torch.Generator().manual_seed(0)
    truth = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))[
        torch.randperm(sum(sizes), generator=generator)
    ]
    centres, text = functional.normalize(torch.randn(2, len(sizes), 32, generator=generator), dim=-1)
    features = functional.normalize(centres[truth] + spread * torch.randn(len(truth), 32, generator=generator))
    rows = np.arange(len(truth))
    encoded = Encoded(rows, Pool(features, {}), rows if groups is None else groups, rows % 5 == 0)
    unanswered = np.full(len(rows), UNANSWERED)
    return Advice(encoded, Guesser(PARAMS, text, 1.0), unanswered, np.zeros(len(rows), bool)), truth.numpy()


def answered(advice, questions, truth):
    labels, is_random = advice.labels.copy(), advice.is_random.copy()
    for each in questions:
        labels[each.image], is_random[each.image] = truth[each.image], each.picked == RANDOM
    return Advice(advice.encoded, advice.guesser, labels, is_random)


def test_herding_takes_what_adds_the_most_weighted_coverage_when_that_is_computed_afresh():
    generator = torch.Generator().manual_seed(0)
    features, weights = torch.randn(60, 4, generator=generator), torch.rand(60, generator=generator)
    points = functional.normalize(features - features.mean(dim=0))
    likeness, taken = gaussian(points, points), [0, 1]
    for _ in range(10):
        taken.append(max(range(60), key=lambda at: weights @ likeness[[*taken, at]].amax(dim=0)))
    chosen = herded(features, weights, features[:2], torch.arange(60), torch.arange(60) > 1)
    assert [next(chosen) for _ in range(10)] == taken[2:]


def test_one_screen_finds_every_class_of_a_lopsided_folder_and_the_next_is_guessed_right():
    advice, truth = folder([200, 100, 40, 20, 10])
    first = advice.questions(12)
    assert {*truth[[each.image for each in first]]} == {*range(5)}
    second = answered(advice, first, truth).questions(12)
    assert [each.guess for each in second] == [truth[each.image] for each in second]


def test_a_class_without_a_label_is_sought_by_its_name_until_it_seems_absent(monkeypatch):
    advice, truth = folder([150, 150, 2], spread=0.15)
    features = advice.encoded.pool.features
    text = functional.normalize(torch.stack([features[truth == label].mean(dim=0) for label in range(3)]))
    advice = Advice(advice.encoded, Guesser(PARAMS, text, 20.0), advice.labels, advice.is_random)
    advice.labels[np.flatnonzero(truth < 2)[:20]] = truth[truth < 2][:20]
    monkeypatch.setattr(module, "weights_of", lambda probabilities: torch.zeros(len(probabilities)))  # no doubt
    assert truth[advice.questions(1)[0].image] == 2
    advice.labels[np.flatnonzero(truth < 2)[:25]] = truth[truth < 2][:25]
    later = Advice(advice.encoded, advice.guesser, advice.labels, advice.is_random)
    assert truth[later.questions(1)[0].image] != 2


def test_every_fifth_question_is_random_and_the_model_never_chooses_what_chance_might():
    advice, truth = folder([30, 30])
    questions = advice.questions(12)
    questions += answered(advice, questions, truth).questions(13)
    assert [each.picked for each in questions] == [CHOSEN] * 4 + [RANDOM, *[CHOSEN] * 4] * 4 + [RANDOM]
    assert all((each.image % 5 == 0) == (each.picked == RANDOM) for each in advice.questions(60))
    assert [each.image for each in advice.questions(30)[:12]] == [each.image for each in questions[:12]]


@pytest.mark.parametrize("at_once", [3000, 16])
def test_each_set_of_near_copies_is_offered_once_whatever_was_answered(monkeypatch, at_once):
    monkeypatch.setattr(module, "_HERDED", at_once)
    advice, _ = folder([30, 30], groups=np.arange(60) // 3 * 3)
    offered = [each.image for each in advice.questions(5)]
    advice = answered(advice, advice.questions(5), np.full(60, WITHOUT_CLASS))
    offered += [each.image for each in advice.questions(100)]
    assert sorted(image // 3 for image in offered) == [*range(20)]


def test_accuracy_rests_on_random_images_alone_each_judged_by_a_head_that_never_saw_it():
    advice, truth = folder([150, 150], spread=10)
    questions = advice.questions(300)
    assert answered(advice, [each for each in questions if each.picked == CHOSEN], truth).accuracy() is None
    found = answered(advice, questions, truth).accuracy()
    assert found.images == 60
    assert found.low < 50 < found.high < 80
    advice, truth = folder([150, 150])
    found = answered(advice, advice.questions(50), truth).accuracy()
    assert (found.accuracy, round(found.low), found.high, found.images) == (100, 72, 100, 10)


def test_the_suspects_are_the_wrong_labels_with_the_right_class_as_their_guess():
    advice, truth = folder([20, 20, 20])
    labels = truth.copy()
    labels[[3, 30]] = (labels[[3, 30]] + 1) % 3
    suspects = Advice(advice.encoded, advice.guesser, labels, advice.is_random).suspects()
    assert {each.image: each.guess for each in suspects} == {3: truth[3], 30: truth[30]}
