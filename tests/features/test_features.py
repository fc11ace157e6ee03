import numpy as np
import open_clip
import pytest
import tiny
import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize

from pretune.backbone.image_tower import Preprocess
from pretune.backbone.loading import load_backbone
from pretune.data.sources import load_dataset
from pretune.errors import InputError


@pytest.fixture
def encoded(make_task, monkeypatch, tmp_path):
    """Build a task on a cache that starts empty, and return how many views had to be encoded."""
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "cache"))

    def count(*arguments, **options):
        totals = [0]
        make_task(*arguments, progress=lambda done, total: totals.append(done), **options)
        return totals[-1]

    return count


def pictures(images):
    return [Image.open(example.location) for example in load_dataset(str(images)).test]


def picture(pixels):
    return Image.fromarray(pixels.astype("uint8"))


@pytest.mark.parametrize("vision", [{}, {"layers": [1, 1, 1, 1], "width": 8, "image_size": 32}], ids=["ViT", "ResNet"])
def test_features_equal_open_clips_own_pipeline(vision, images, make_task, tmp_path):
    name = tiny.write_open_clip(tmp_path, vision=vision)
    model, _, transform = open_clip.create_model_and_transforms(name)
    expected = model.eval().encode_image(torch.stack([*map(transform, pictures(images))]), normalize=True)
    np.testing.assert_allclose(make_task(load_backbone(name)).test.views[0].features, expected.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("write", "processor"),
    [
        (tiny.write_transformers_clip, "CLIPImageProcessorPil"),
        (tiny.write_transformers_siglip, "SiglipImageProcessorPil"),
    ],
)
def test_features_equal_transformers_own_pipeline(write, processor, images, make_task, tmp_path):
    backbone = load_backbone(write(tmp_path))
    pixels = getattr(transformers, processor).from_pretrained(tmp_path)(pictures(images), return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(tmp_path).get_image_features(**pixels).pooler_output
    np.testing.assert_allclose(make_task(backbone).test.views[0].features, normalize(expected).detach(), atol=1e-5)


def test_only_what_the_cache_lacks_is_encoded(encoded, clip, siglip, images_copy):
    shots, others = 3 * 8, 6 * 12
    assert encoded(clip) == 2 * shots + others
    assert encoded(clip) == 0
    assert encoded(clip, images_copy) == 0
    assert encoded(clip, views=3) == shots
    assert encoded(clip, augment="reference") == 2 * shots
    assert encoded(clip, resize="pad") == 2 * shots + others
    assert encoded(siglip) == 2 * shots + others
    Image.new("RGB", (9, 9)).save(images_copy / "images/0/19.png")
    assert encoded(clip, images_copy) == 1


def test_views_differ_from_each_other_and_repeat_on_a_new_cache(clip, make_task, monkeypatch, tmp_path):
    first = [view.features for view in make_task(clip, augment="reference", views=3).train.views]
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path))
    np.testing.assert_allclose(
        make_task(clip, augment="reference", views=2).train.views[1].features, first[1], atol=1e-6
    )
    assert (np.abs(first[0] - first[1]).max(axis=1) > 1e-4).all()


@pytest.mark.parametrize("augment", ["none", "light"])
def test_pad_cuts_nothing_off(augment):
    pixels = np.zeros((20, 80, 3))
    pixels[:, :3, 0] = pixels[:, -3:, 1] = 255
    brightest = {
        fit: [
            Preprocess((64, 64), fit, "bicubic", (0,) * 3, (1,) * 3)(picture(pixels), augment, seed)
            for seed in range(20)
        ]
        for fit in ("pad", "crop")
    }
    assert all(view[0].max() > 200 and view[1].max() > 200 for view in brightest["pad"])
    assert all(view.max() == 0 for view in brightest["crop"])


def test_the_reference_crop_covers_the_published_areas_and_flips_half_the_time():
    ramp = np.arange(256)
    image = picture(np.stack([*np.meshgrid(ramp, ramp), np.zeros((256, 256))], axis=-1))
    preprocess = Preprocess((256, 256), "crop", "nearest", (0,) * 3, (1,) * 3)
    views = torch.tensor(np.stack([preprocess(image, "reference", seed) for seed in range(300)])) / 255
    across, down = views[:, 0, 0, -1] - views[:, 0, 0, 0], views[:, 1, -1, 0] - views[:, 1, 0, 0]
    areas, ratios = across.abs() * down, across.abs() / down
    assert 0.07 < areas.min() < 0.1
    assert areas.max() > 0.9
    assert 0.73 < ratios.min() < 0.8 < 1.25 < ratios.max() < 1.36
    assert 0.4 < (across < 0).float().mean() < 0.6


def test_a_damaged_cache_is_named_with_the_remedy(encoded, clip, tmp_path):
    encoded(clip)
    [file] = (tmp_path / "cache").glob("features*")
    file.write_bytes(b"damaged" * 1000)
    with pytest.raises(InputError, match=f"{file.name}.*Delete that file"):
        encoded(clip)
