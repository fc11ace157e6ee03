"""What makes a step fast: packed weights on the CPU, and on a GPU a step that never waits and can be captured."""

import pickle
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pretune
from pretune.backbone.compute import CPU, Compute
from pretune.backbone.linear import FrozenLinear
from pretune.training.footprint import trials_a_gpu

TEXT_ONLY = [
    {"method": "pre"},
    {"method": "kgcoop", "encoder": "transformer", "dropout": 0.0},
    {"method": "prograd"},
    {"method": "cocoop", "depth": 2},
]


def trained(trainer):
    while not trainer.finished:
        trainer.advance()
    return trainer.prompt().tensors["context"]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.add(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("rows", [1, 28, 700])
def test_packed_weights_give_the_plain_product_and_its_gradient(rows):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(2, rows, 96, requires_grad=True), torch.randn(160, 96), torch.randn(160)
    ours, plain = FrozenLinear(weight, bias)(x), x @ weight.T + bias
    direction = torch.randn_like(plain)
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, x, direction) for each in (ours, plain)), atol=1e-4, rtol=1e-4
    )


def test_a_tower_that_has_run_travels_without_its_packed_weights(make_trainer):
    trainer = make_trainer()
    size = len(pickle.dumps(replace(trainer.tower, tokenizer=None)))
    context = trained(trainer)
    vars(tower := replace(trainer.tower, tokenizer=None)).update(_linears=trainer.tower._linears)
    assert len(pickle.dumps(tower)) == size
    assert torch.equal(trained(make_trainer()), context)


@pytest.mark.parametrize("given", TEXT_ONLY, ids=lambda given: given["method"])
def test_a_step_reads_nothing_back_and_makes_no_tensor_from_the_hosts_memory(make_trainer, given):
    trainer = make_trainer(**given)
    trainer.advance()
    images, labels = next(trainer.task.train.views[0].batches(8, "cpu")), torch.tensor(trainer.task.train.labels[:8])
    with Operations() as seen:
        trainer.step(images, labels)
    assert "_fused_sgd_" in seen.names
    assert not seen.names & {"_local_scalar_dense", "nonzero", "is_nonzero", "lift_fresh", "equal"}


def test_bfloat16_is_a_setting_with_features_and_a_folder_of_its_own(clip_name, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "cache"))
    given = {"data": images, "backbone": clip_name, "epochs": 2, "views": 1, "resources.gpu": 0}
    full, half = (pretune.run_training(overrides=given | {"precision": each}) for each in (None, "bfloat16"))
    assert full.prompt != half.prompt
    assert {file.stem.split("-")[-1] for file in tmp_path.glob("cache/features*")} == {"float32", "bfloat16"}


@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("given", TEXT_ONLY, ids=lambda given: given["method"])
def test_a_gpu_trains_the_prompt_that_the_cpu_does(make_trainer, given, graphs):
    on_cpu, on_gpu = (make_trainer(compute=each, epochs=5, **given) for each in (CPU, Compute("cuda", graphs=graphs)))
    start, expected = on_cpu.prompt().tensors["context"], trained(on_cpu)
    assert (trained(on_gpu) - expected).norm() < 0.02 * (expected - start).norm()


@pytest.mark.cuda
def test_many_tiny_trials_fit_on_a_gpu(make_trainer):
    trainer = make_trainer(compute=Compute("cuda"))
    assert trials_a_gpu([trainer.params], {"data": trainer.task}, trainer.tower, folds=False) > 1
