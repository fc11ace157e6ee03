"""What makes a step fast: packed weights on the CPU, and on a GPU a step that never waits and can be captured."""

import copy
import pickle
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from simulated import on_card, second_device
from test_parts import PARTS, label
from torch.nn import functional
from watching import Spy

import pretune
from pretune import selftest
from pretune.backbone import compute
from pretune.backbone.compute import CPU, Compute, FrozenLinear, compute_on, gpu_fault
from pretune.backbone.vision_transformer import VisionTransformer
from pretune.config.request import load_definition
from pretune.errors import InputError
from pretune.features.texts import template_features
from pretune.parts.core.registry import BUILT_IN
from pretune.search import driver
from pretune.selftest import random_clip
from pretune.training.execution import RunFailure
from pretune.training.sharing import SharedPasses
from pretune.training.trainer import Trainer
from pretune.training.workers import InProcessExecutor

CARD = Compute("cuda")


def trained(trainer):
    while not trainer.finished:
        trainer.advance()
    return trainer.prompt().tensors["context"]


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


def test_the_simulated_device_refuses_mixed_tensors_and_notes_waits():
    with second_device() as waits:
        there = torch.ones(3, device="cuda").requires_grad_()
        (there * 2).sum().backward()
        assert (there.grad.is_cuda, waits) == (True, [])
        with pytest.raises(RuntimeError, match="same device"):
            there + torch.ones(3)
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(3)[there.long()]
        assert (there[there > 0].sum().item(), there.cpu().is_cuda) == (3, False)
        assert waits == ["a mask", "_local_scalar_dense", "cpu"]
        with pytest.raises(RuntimeError, match="C compiler"):
            torch.einsum("iw,icw->ic", there.expand(2, 3), there.expand(2, 4, 3)).sum().backward()


UNTRAINED = [{"method": name} for name in ("zeroshot", "gda", "tip_adapter", "clap", "frozen")]
PER_TOKEN = [{"encoder": encoder, "shared": False} for encoder in ("transformer", "bilstm")]


@pytest.mark.parametrize("given", [*PARTS, *UNTRAINED, *PER_TOKEN], ids=label)
def test_every_part_runs_on_a_second_device_and_no_step_waits_for_it(
    without_onednn, make_trainer, deep_clip, given, monkeypatch
):
    monkeypatch.setattr("pretune.parts.heads.clap._EPOCHS", 2)
    monkeypatch.setattr("pretune.features.logistic._MOST_STEPS", 2)
    made = make_trainer(deep_clip, **given | {"epochs": 2, "batch_size": 12})
    task = replace(made.task, image_tower=copy.deepcopy(made.task.image_tower))
    with second_device() as waits:
        trainer = Trainer(made.params, task, deep_clip.text.to(CARD), 1)
        trainer.advance(validate=False)
        waits.clear()
        for shares in (False, True) if trainer.epochs else ():
            trainer.epoch = 1
            SharedPasses(trainer.tower).finish(trainer.advancing(validate=False, shares=shares))
            if not trainer.parts.replacements.step_classes:  # which must know the classes before it can go on
                assert waits == ["_local_scalar_dense"], "an epoch waits once, for its loss"
            waits.clear()
            if not BUILT_IN.can_share(trainer.params) or "shared" in given:
                break
        product = trainer.finish(trainer.advance())
    assert (product.provenance.device, len(product.tested.predicted)) == ("cuda", len(task.test.labels))


def test_a_classifier_is_searched_and_used_on_a_second_device(
    without_onednn, rough_probe, clip_name, folders, tracking_uri, tmp_path, monkeypatch
):
    monkeypatch.setattr("pretune.features.logistic._MOST_STEPS", 2)
    monkeypatch.setattr(compute, "gpu_fault", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a simulated card")
    monkeypatch.setattr("pretune.inference.loaded.compute_on", lambda *_: CARD)
    overrides = {"data": folders, "backbone": clip_name, "trials": 6, "epochs": 2, "precision": "float32"}
    with second_device():
        definition = load_definition("classifier", overrides)
        result = driver.search(definition, tmp_path / "out", tracking_uri, Spy(), executor=InProcessExecutor(gpu=True))
        [there] = pretune.load_prompt(result.out).predict([folders / "owl/0.png"])
    assert {(run.state, run.provenance.device) for run in result.trials} == {("complete", "cuda")}
    assert (there.label, there.unknown) == ("owl", False)


@pytest.mark.parametrize(
    ("error", "may_pass"),
    [
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB."), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_every_way_to_run_out_of_memory_gets_another_try(error, may_pass):
    assert RunFailure.of(error).may_pass == may_pass


@pytest.fixture
def card_with(monkeypatch):
    """Let torch find a card, and then meet a warning while it looks, or an error when it computes."""

    def card_with(*, built=True, warning=None, error=None):
        def is_available():
            if warning:
                warnings.warn(warning, stacklevel=1)
            return not warning

        def ones(*size, device):
            raise RuntimeError(error)

        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        gpu_fault.cache_clear()

    yield card_with
    gpu_fault.cache_clear()


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ({"built": False}, "built without CUDA"),
        ({"warning": "CUDA initialization: The NVIDIA driver on your system is too old"}, "driver on your system"),
        ({"error": "CUDA error: no kernel image is available for execution on the device"}, "no kernel image"),
    ],
)
def test_a_card_that_torch_cannot_use_is_named_with_the_reason(card_with, fault, says):
    card_with(**fault)
    notes = []
    assert (compute_on("cpu", notes.append), notes) == (CPU, [])
    assert compute_on("auto", notes.append) == CPU
    assert says in notes[0]
    with pytest.raises(InputError, match=f"device: cuda cannot be used: .*{says}"):
        compute_on("cuda", notes.append)


def test_a_card_that_is_only_full_is_not_given_up_on(card_with):
    card_with(error="CUDA error: out of memory")
    with pytest.raises(OSError, match="no free memory"):
        compute_on("auto", print)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine without a GPU")
def test_every_verb_that_computes_takes_a_device(cli, clip_name, images):
    given = ["--data", images, "--backbone", clip_name]
    cli("train", "--method", "zeroshot", *given, "--out", "run", "--device", "cpu")
    verbs = [["train", *given], ["search", "--space", "pre", *given], ["selftest"]]
    verbs += [["predict", "run", images], ["evaluate", "run", *given]]
    for verb in verbs:
        assert "--device cpu" in cli(*verb, "--device", "cuda", status=2).stderr
        assert "device: 'tpu' is not known" in cli(*verb, "--device", "tpu", status=2).stderr


def test_passes_without_gradients_are_sized_by_the_cards_free_memory(deep_clip, monkeypatch):
    tower, clips = copy.deepcopy(deep_clip.image), [np.zeros((1, 3, 16, 16), np.uint8)] * 128
    monkeypatch.setattr(compute, "_CARD_SHARE", 1e-4)
    with second_device():
        assert len(tower._chunks(clips, CARD)) > 4
        with torch.no_grad():
            assert len(tower._chunks(clips, CARD)) == 1
            monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (4 * 10**6, 2**33))
            assert len(tower._chunks(clips, CARD)) == 2


def test_the_selftest_holds_methods_against_the_cpu_and_names_one_that_differs(without_onednn, monkeypatch):
    monkeypatch.setattr(selftest, "PRESETS", {name: selftest.PRESETS[name] for name in ("pre", "coop")})
    monkeypatch.setattr(selftest, "_OTHERS", {})
    monkeypatch.setattr(selftest, "_speeds", lambda *_: [])
    monkeypatch.setattr(selftest, "random_clip", lambda small: random_clip(small=True))
    assert selftest.run_selftest(CPU, (lines := []).append)
    assert "shared passes | 2 of 2 agree" in "".join(lines)
    monkeypatch.setattr(SharedPasses, "take", lambda self, steps: 1 / 0)
    assert not selftest.run_selftest(CPU, lines.append)
    assert "| **Fault**: coop, shared passes | ZeroDivisionError: division by zero |" in lines


def test_the_selftest_times_whole_trials_and_real_decoding(without_onednn, monkeypatch):
    monkeypatch.setattr(selftest, "_EPOCHS", 2)
    backbone = random_clip(small=True)
    assert min(*selftest.images_a_second(backbone, CPU, 1), selftest.trials_a_minute(backbone, CPU, 2, shares=True)) > 0


def test_bfloat16_is_a_setting_with_features_and_a_folder_of_its_own(clip_name, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "cache"))
    given = {"data": images, "backbone": clip_name, "epochs": 2, "views": 1, "resources.gpu": 0}
    full, half = (pretune.run_training(overrides=given | {"precision": each}) for each in (None, "bfloat16"))
    assert full.prompt != half.prompt
    assert {file.stem.split("-")[-1] for file in tmp_path.glob("cache/features*")} == {"float32", "bfloat16"}


def test_the_selftest_passes_bfloat16s_rounding_but_not_a_kernel_that_is_a_tenth_off(without_onednn, monkeypatch):
    monkeypatch.setattr(selftest, "PRESETS", {"pre": selftest.PRESETS["pre"]})
    monkeypatch.setattr(selftest, "_OTHERS", {})
    backbone, attend = random_clip(small=True), functional.scaled_dot_product_attention

    def faults():
        return [each.way for each in selftest.agreements(backbone, Compute("cpu", torch.bfloat16)) if each.fault]

    def broken(query, *others):
        return attend(query, *others) * (1.1 if query.dtype == torch.bfloat16 else 1)

    assert faults() == []
    monkeypatch.setattr(functional, "scaled_dot_product_attention", broken)
    assert faults() == ["one step in bfloat16"]


def test_the_selftests_full_pass_fills_a_chunk_on_a_second_device(without_onednn, monkeypatch):
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 2**30)
    backbone = random_clip(small=True)
    with second_device():
        assert selftest._full_pass(backbone, CARD, 64).startswith("12% of the card")


def test_a_card_never_gets_cudnns_attention_and_the_programs_own_choice_stays(clip, monkeypatch):
    attend, allowed = functional.scaled_dot_product_attention, set()

    def watched(*arguments):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    with second_device():
        template_features(("a {}",), ["cat"], clip.text.to(CARD))
    assert (allowed, torch.backends.cuda.cudnn_sdp_enabled()) == ({False}, True)


def test_a_pass_with_gradients_grows_with_the_cards_memory(monkeypatch):
    def tokens(gigabytes):
        monkeypatch.setattr(compute, "card_bytes", lambda: gigabytes * 10**9)
        return compute.tokens_a_chunk(512, 12, CARD)

    assert (tokens(8), tokens(80), compute.tokens_a_chunk(512, 12, CPU)) == (3487, 34877, 4650)


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr(compute, "gpu_fault", lambda: "torch was built without CUDA")
    monkeypatch.setattr(compute, "has_a_card", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    compute.mac_gpu_fault.cache_clear()
    yield
    compute.mac_gpu_fault.cache_clear()


def test_a_macs_gpu_encodes_the_images_and_nothing_else(mac, without_onednn, images, tmp_path, monkeypatch):
    devices, features = set(), VisionTransformer.features
    given = {"data": images, "backbone": tiny.write_open_clip(tmp_path / "clip"), "epochs": 2, "views": 1}

    def watched(layers, pixels):
        devices.add(on_card(pixels))
        return features(layers, pixels)

    monkeypatch.setattr(VisionTransformer, "features", watched)
    monkeypatch.setattr("pretune.backbone.image_tower.ImageTower.takes_int8", False)
    with second_device():
        ours = pretune.run_training(overrides=given | {"resize": "pad"}, out=tmp_path / "mac")
        [there] = pretune.load_prompt(ours.prompt).predict([Image.new("RGB", (20, 20))])
    assert (devices, ours.provenance.device, ours.provenance.image_precision) == ({True}, "cpu", "float32")
    [here] = pretune.load_prompt(ours.prompt, device="cpu").predict([Image.new("RGB", (20, 20))])
    assert (devices, here.probabilities) == ({True, False}, pytest.approx(there.probabilities, abs=1e-5))


def test_a_mac_whose_gpu_disagrees_gets_a_plain_note_and_never_the_advice_to_install_cuda(mac, monkeypatch):
    notes = []
    monkeypatch.setattr(functional, "silu", lambda x, **_: torch.sigmoid(x) * x * (1.01 if on_card(x) else 1))
    with second_device():
        assert compute_on("auto", notes.append) == CPU
    assert notes == [
        "This Mac's GPU is not used, so images are encoded on the CPU: its results differ from the CPU's. "
        "--device cpu silences this."
    ]
    with pytest.raises(InputError, match="a Mac has no cuda"):
        compute_on("cuda", notes.append)


def test_the_tests_for_a_card_start_without_ray_mlflow_or_optuna():
    absent = ["ray", "mlflow", "optuna", "sqlalchemy", "selenium", "typer"]
    program = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", program, "-m", "cuda", "-n0", "--collect-only"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert (done.returncode, "test_card.py" in done.stdout) == (0, True), done.stdout + done.stderr
