"""A prompt of several members."""

import pytest
import tiny
import torch

from pretune.model.ensemble import Ensemble, averaged
from pretune.model.prompt import Prompt
from pretune.parts.core.arguments import Towers
from pretune.training.evaluator import cost_of

TEXT_ONLY = [{"method": "coop"}, {"method": "tcp", "tcp_layer": 2}, {"method": "pre", "depth": 2, "lr": 0.2}]


def trained(make_trainer, configurations):
    trainers = [make_trainer(**given) for given in configurations]
    for trainer in trainers:
        while not trainer.finished:
            trainer.advance()
    return trainers


def test_a_prompt_file_holds_several_members(make_trainer, tmp_path):
    prompts = [make_trainer(method=method).prompt() for method in ("coop", "cocoop")]
    (tmp_path / "prompt").write_bytes(Prompt.joined(prompts).to_bytes())
    for member, prompt in zip(Prompt.load(tmp_path / "prompt").members, prompts, strict=True):
        assert (member.params, member.parts) == (prompt.params, prompt.parts)
        torch.testing.assert_close(member.tensors, prompt.tensors)


def test_text_only_members_give_the_mean_of_their_logits_at_the_cost_of_one(make_trainer, clip):
    trainers = trained(make_trainer, TEXT_ONLY)
    task, own = trainers[0].task, torch.stack([each.evaluator.test_logits() for each in trainers])
    ensemble = Ensemble.of(Prompt.joined([each.prompt() for each in trainers]), tiny.CLASSES, Towers(clip.text, None))
    assert own.std(dim=0).mean() > 0.1
    torch.testing.assert_close(next(ensemble.logits(task.test.views[0])), own.mean(dim=0), atol=1e-4, rtol=0)
    assert cost_of(ensemble, task).flops == trainers[0].evaluator.cost.flops


def test_other_members_join_the_folded_ones_with_a_share_each(make_trainer, clip):
    trainers = trained(make_trainer, [*TEXT_ONLY[:2], {"method": "cocoop"}, {"method": "frozen", "head": "gda"}])
    first, second, *others = (each.evaluator.test_logits() for each in trainers)
    ensemble = Ensemble.of(Prompt.joined([each.prompt() for each in trainers]), tiny.CLASSES, Towers(clip.text, None))
    found = torch.cat([*ensemble.logits(trainers[0].task.test.views[0])])
    folded = (first + second) / 2
    torch.testing.assert_close(found[:, 3:], (first + second + sum(others))[:, 3:] / 4, atol=1e-4, rtol=0)
    divisions = 2 * folded[:, :3].softmax(dim=1) + sum(each[:, :3].softmax(dim=1) for each in others)
    torch.testing.assert_close(found[:, :3].softmax(dim=1), divisions / 4, atol=1e-4, rtol=0)


def test_one_overconfident_member_does_not_outvote_two():
    logits = torch.tensor([[[0.0, 3.0, 0.0]], [[0.0, 3.0, 0.0]], [[3.0, -500.0, 0.0]]])
    found = averaged(logits, torch.full([3], 1 / 3), torch.tensor([True, True, False]))
    assert found.argmax().item() == 1


@pytest.mark.parametrize("kept", [slice(0, 3), slice(3, 5)], ids=["trained", "unseen"])
def test_each_kind_of_name_is_scored_as_it_would_be_alone(kept):
    logits = 5 * torch.randn(4, 20, 5, generator=torch.Generator().manual_seed(0))
    shares, is_trained = torch.full([4], 0.25), torch.arange(5) < 3
    alone = averaged(logits[..., kept], shares, is_trained[kept])
    torch.testing.assert_close(averaged(logits, shares, is_trained)[:, kept], alone)
