"""Videos in class folders."""

import re
import sys

import av
import numpy as np
import plain
import pytest
import torch
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from PIL import Image
from torch.nn import functional

import pretune
from pretune.data.inspection import decode_video
from pretune.errors import InputError
from pretune.parts.core.arguments import Batch

CODECS = {"mp4": "libx264", "mov": "mpeg4", "avi": "mpeg4", "mkv": "mpeg4", "webm": "libvpx-vp9", "mpg": "mpeg2video"}


def write_video(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(CODECS[path.suffix[1:].lower()], 25, width=32, height=16, pix_fmt="yuv420p")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.clip(0, 255).astype("uint8"), "rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture
def videos(folders):
    """Each class has six videos beside its ten images."""
    generator = np.random.default_rng(0)
    for folder in sorted(folders.iterdir()):
        for index in range(6):
            write_video(folder / f"clip {index}.AVI", generator.uniform(0, 255, (5 + index, 16, 32, 3)))
    return folders


@pytest.mark.parametrize("ending", CODECS)
@pytest.mark.parametrize(("length", "picked"), [(24, [3, 9, 15, 21]), (2, [0, 0, 1, 1])])
def test_frames_are_spaced_evenly(tmp_path, ending, length, picked):
    file = write_video(tmp_path / f"a.{ending}", [np.full((16, 32, 3), 10 * index) for index in range(length)])
    assert [round(np.mean(frame) / 10) for frame in decode_video(file.read_bytes(), 4)] == picked


def test_a_phone_video_is_turned_upright(tmp_path):
    frame = np.zeros((16, 32, 3))
    frame[:, :16] = 255
    content = write_video(tmp_path / "a.mp4", [frame] * 3).read_bytes()
    # The track's display matrix, for a quarter turn clockwise: the left half becomes the top.
    start = content.index(b"tkhd") + 44
    matrix = np.array([0, 1 << 16, 0, -(1 << 16), 0, 0, 0, 0, 1 << 30], ">i4").tobytes()
    [image] = decode_video(content[:start] + matrix + content[start + 36 :], 1)
    assert (image.size, image.getpixel((8, 4))[0] > 200, image.getpixel((8, 28))[0] < 50) == ((16, 32), True, True)


def test_frames_are_encoded_apart_and_averaged_with_and_without_prompts(deep_clip, make_trainer, videos):
    trainer = make_trainer(deep_clip, data=videos, method="promptsrc", depth=2)
    stock, images = plain.OpenClip(deep_clip.identity.name), trainer.task.train.views[0]
    assert {clip.shape[0] for clip in images.pixels} == {1, 4}
    frames = [deep_clip.image.preprocess.normalise(torch.tensor(np.array(clip))) for clip in images.pixels]
    for prompts, actual in (
        (None, torch.tensor(images.features)),
        (trainer.model.vision, trainer.evaluator.scorer(with_new=False).score(Batch(images, "cpu")).image),
    ):
        torch.testing.assert_close(actual, torch.stack([plain.image_feature(stock, each, prompts) for each in frames]))


@pytest.mark.parametrize("given", [{"method": "xclip"}, {"method": "ivlp", "depth": 2, "temporal": True}], ids=str)
def test_a_temporal_head_starts_at_mean_pooling_and_is_then_the_published_formula(
    deep_clip, make_trainer, videos, given
):
    trainer = make_trainer(deep_clip, data=videos, temporal_spread=1.0, **given)
    stock, images = plain.OpenClip(deep_clip.identity.name), trainer.task.train.views[0]
    clips = make_trainer(deep_clip, data=videos, method="ivlp", depth=2).task.train.views[0].pixels
    prompts, head = trainer.model().vision, trainer.model.temporal
    normalise = deep_clip.image.preprocess.normalise

    def raw_frames(clip):
        frames = [stock.read_image(plain.image_tokens(stock, each, prompts)) for each in normalise(torch.tensor(clip))]
        return torch.stack(frames).expand(4, -1)

    def features():
        return trainer.evaluator.scorer().image_features(images)

    frames = torch.stack([raw_frames(np.array(clip)) for clip in clips])
    torch.testing.assert_close(features(), functional.normalize(frames.mean(dim=1)))

    for weight in head.parameters():
        weight.detach().normal_(0, 0.2)
    [ours], block = head, ResidualAttentionBlock(64, 8, act_layer=QuickGELU)
    names = {"self_attn": "attn", "norm": "ln_", "linear1": "mlp.c_fc", "linear2": "mlp.c_proj"}
    renamed = {
        re.sub("|".join(names), lambda found: names[found[0]], key): each for key, each in ours.state_dict().items()
    }
    block.load_state_dict(renamed)
    expected = frames + block(frames + head.positions - head.positions.mean(dim=0))
    torch.testing.assert_close(features(), functional.normalize(expected.mean(dim=1)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_temporal_head_learns_an_order_of_frames_that_their_mean_cannot_show(clip_name, tmp_path):
    generator = np.random.default_rng(0)
    for index in range(30):
        fading = np.linspace(1, 0.1, 4)[:, None, None, None] * generator.uniform(100, 255, (16, 32, 3))
        write_video(tmp_path / f"clips/darker/{index}.mkv", fading)
        write_video(tmp_path / f"clips/lighter/{index}.mkv", fading[::-1])
    overrides = {"data": tmp_path / "clips", "backbone": clip_name, "base_classes": "all", "frames": 4}
    overrides |= {"augment": "none", "epochs": 40, "lr": 0.003, "batch_size": 8}
    pooled = pretune.run_training(overrides=overrides | {"method": "coop"}, out=tmp_path / "mean")
    run = pretune.run_training(overrides=overrides | {"method": "xclip", "temporal_spread": 1}, out=tmp_path / "head")
    assert run.test.base >= 90 > 70 > pooled.test.base
    prompt = pretune.load_prompt(run.prompt)
    assert prompt.evaluate(tmp_path / "clips").test == run.test
    assert prompt.predict([Image.new("RGB", (32, 16))])[0].label in ("darker", "lighter")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_prompt_remembers_its_frames_and_the_cache_tells_them_apart(clip_name, videos, tmp_path):
    overrides = {"data": videos, "backbone": clip_name, "epochs": 2, "views": 1}
    runs = [pretune.run_training(overrides=overrides | {"frames": each}, out=tmp_path / str(each)) for each in (1, 3)]
    prompts = [pretune.load_prompt(run.prompt) for run in runs]
    assert [prompt.evaluate(videos).test for prompt in prompts] == [run.test for run in runs]
    assert [prompt._saved.frames for prompt in prompts] == [1, 3]
    assert not torch.equal(*(prompt._saved.tensors["context"] for prompt in prompts))


def test_broken_videos_are_named_and_a_playlist_is_not_followed(folders, look):
    real = write_video(folders / "cat/real.mp4", np.zeros((3, 16, 32, 3)))
    (folders / "cat/cut.mp4").write_bytes(real.read_bytes()[:200])
    (folders / "cat/list.mp4").write_text(f"ffconcat version 1.0\nfile {real.name}\n")
    assert sorted(each.example.name for each in look(folders).selection.broken) == ["cat/cut.mp4", "cat/list.mp4"]
    with av.open(folders / "cat/list.mp4") as followed:
        assert followed.streams.video


def test_without_pyav_the_remedy_is_named(folders, look, monkeypatch):
    (folders / "cat/a.mp4").write_bytes(b"any")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match="pip install av"):
        look(folders, skip_broken=True)


@pytest.mark.parametrize("ending", ["avi", "mkv"])
def test_a_title_that_is_not_utf8_does_not_matter(tmp_path, ending):
    with av.open(file := tmp_path / f"a.{ending}", "w") as container:
        stream = container.add_stream("mpeg4", 25, width=32, height=16)
        container.metadata["title"] = stream.metadata["title"] = "MXller"
        container.mux([*stream.encode(av.VideoFrame.from_image(Image.new("RGB", (32, 16)))), *stream.encode()])
    assert len(decode_video(file.read_bytes().replace(b"MXller", b"M\xfcller"), 2)) == 2
