"""The fits behind the kernel and the linear head, against plain ones, with few rows and with many."""

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from pretune.features import kernel
from pretune.features.logistic import fit_logistic, with_ones
from pretune.parts.core.arguments import Scored, Shots
from pretune.parts.heads.kernel import Kernel


def clouds(count, width, classes=4):
    generator, labels = torch.Generator().manual_seed(0), torch.arange(count) % (classes + 1) % classes
    means = torch.randn(classes, width, generator=generator)
    return functional.normalize(means[labels] + 2 * torch.randn(count, width, generator=generator)), labels


@pytest.mark.parametrize(("count", "width"), [(20, 64), (200, 8)])
def test_logistic_regression_is_scikit_learns(count, width):
    features, labels = clouds(count, width)
    penalties = [1e-2, 1e-4]
    for penalty, weight in zip(penalties, fit_logistic(with_ones(features), labels, 4, penalties), strict=True):
        plain = LogisticRegression(C=1 / penalty / count, class_weight="balanced", tol=1e-9, max_iter=5000)
        expected = torch.tensor(plain.fit(features.double(), labels).predict_proba(features.double())).float()
        torch.testing.assert_close((with_ones(features) @ weight).softmax(dim=1), expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize("width", [3, 32])
def test_a_fit_on_centres_solves_its_normal_equations_and_comes_near_the_exact_one(width, monkeypatch):
    points, labels = clouds(1000, width)
    weights, targets = 250 / labels.bincount()[labels], functional.one_hot(labels).float()
    exact = kernel.fit_kernel(0.7 * points, labels, weights, targets, 1)
    for name, value in {"_MOST_EXACT": 500, "_CENTRES": 200, "_AT_ONCE": 300, "_BAND": 64}.items():
        monkeypatch.setattr(kernel, name, value)
    torch.manual_seed(0)
    fit = kernel.fit_kernel(0.7 * points, labels, weights, targets, 1)
    assert len(fit.centres) == pytest.approx(200, abs=4)

    basis, among = (kernel.gaussian(each.double(), fit.centres.double()) for each in (0.7 * points, fit.centres))
    weighted = basis.T * weights
    plain = torch.linalg.solve(weighted @ basis + among + 1e-9 * torch.eye(len(among)), weighted @ targets.double())
    torch.testing.assert_close(basis @ fit.coefficients, basis @ plain, atol=0.01, rtol=0)
    whole = kernel.gaussian(0.7 * points, exact.centres).double() @ exact.coefficients
    assert ((basis @ fit.coefficients).argmax(dim=1) == whole.argmax(dim=1)).double().mean() > 0.95


def test_few_shots_are_held_to_names_that_suit_them_and_not_to_others():
    """The third coordinate has nothing to do with the classes, but happens to divide the shots."""
    shots = functional.normalize(torch.tensor([[1, 0.9, 1], [1, 0.9, 0.9], [0.9, 1, -1], [0.9, 1, -0.9]]))
    image, labels = functional.normalize(torch.tensor([[1, 0.85, -0.5]])), torch.tensor([0, 0, 1, 1])

    def scores(text, prior):
        given = {
            "kernel_sharpness": 1,
            "kernel_ridge": 0.1,
            "kernel_text": 0,
            "kernel_shrinkage": 1,
            "head_strength": 1,
        }
        head = Kernel(given | {"kernel_prior": prior})
        head.fitted = head.fit(Shots(shots[None], labels, labels.bincount(), 200, {}, text))
        return head.scores(Scored(200 * image @ text.T, image, 200, torch.arange(2), {}, None))

    right, wrong = torch.eye(3)[:2], torch.eye(3)[[1, 0]]
    assert [int(scores(right, prior).argmax()) for prior in (0, 2)] == [1, 0]
    assert torch.equal(scores(wrong, 2), scores(wrong, 0))
