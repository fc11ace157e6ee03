"""Real weights on real images, against each family's own library. A model that the hub refuses is skipped."""

import huggingface_hub
import open_clip
import pytest
import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from PIL import Image
from test_text_tower import assert_equals_stock, stock_transformers
from torch.nn.functional import normalize

import pretune
from pretune.backbone.compute import CPU, Compute
from pretune.backbone.encoders import load_encoder
from pretune.backbone.loading import load_backbone
from pretune.backbone.names import PINNED_REVISIONS
from pretune.errors import cause_of

pytestmark = pytest.mark.weights

CLIP = "ViT-B-16:openai"
SIGLIP, SIGLIP_2 = "hf-hub:google/siglip-base-patch16-224", "hf-hub:google/siglip2-base-patch16-224"
NAMES = ["Annual Crop Land", "Forest", "Highway or Road", "Residential Buildings", "Sea or Lake"]
INT8 = Compute(image_precision="int8")


def served(name):
    repository, file = name.removeprefix("hf-hub:"), "model.safetensors"
    if name == CLIP:
        repository, file = "timm/vit_base_patch16_clip_224.openai", "open_clip_model.safetensors"
    try:
        huggingface_hub.hf_hub_download(repository, file)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"the hub does not serve {repository}: {cause_of(error)}")
    return name


@pytest.fixture(scope="module")
def photos(real_data):
    """Two that are scaled up, and two oblong ones that are scaled down."""
    folders = ["eurosat/2750/Forest", "eurosat/2750/Highway", "caltech-folders/ketch", "trashnet/glass"]
    return [Image.open(min((real_data / folder).iterdir())).convert("RGB") for folder in folders]


def test_the_default_encoders_are_pinned_and_keep_their_features_in_int8(photos):
    backbone = load_backbone(served(CLIP)).encoder
    dino = load_encoder(served("hf-hub:timm/vit_small_patch14_dinov2.lvd142m"))
    clips = [backbone.tower.preprocess(photo)[None] for photo in photos]
    assert [each.identity.revision for each in (backbone, dino)] == [*PINNED_REVISIONS.values()]
    for encoder in (backbone, dino):
        exact, rounded = encoder.tower.encode(clips, CPU), encoder.tower.frozen_frames(clips, INT8)
        assert (encoder.tower.precision_under(INT8), (exact * normalize(rounded)).sum(1).min() > 0.98) == ("int8", True)
    theirs = load_encoder(served("hf-hub:facebook/dinov2-small"))
    assert theirs.tower.takes_int8
    assert (exact * theirs.tower.encode(clips, CPU)).sum(dim=1).min() > 0.95  # the libraries resample positions apart


def zero_shot(name, real_data, out, **settings):
    given = {"method": "zeroshot", "data": real_data / "eurosat", "backbone": name, "val_shots": 1, **settings}
    given["precision"] = "float32"
    return pretune.run_training(overrides=given, out=out)


def assert_predicts(expected_logits, name, photos, real_data, out):
    run = zero_shot(name, real_data, out, test_shots=1, template="a photo of a {}.")
    predictions = pretune.load_prompt(run.prompt).predict(photos, NAMES)
    actual = torch.tensor([[*each.probabilities.values()] for each in predictions])
    torch.testing.assert_close(actual.log(), expected_logits.log_softmax(dim=1), atol=2e-3, rtol=0)


def test_clip_equals_open_clips_quickgelu_model(photos, real_data, tmp_path):
    name = served(CLIP)
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-16-quickgelu", "openai")
    with torch.no_grad():
        texts = open_clip.tokenize([f"a photo of a {each}." for each in NAMES])
        logits, _ = model.eval().get_logits(torch.stack([*map(transform, photos)]), texts)
    assert_predicts(logits, name, photos, real_data, tmp_path)
    tower = load_backbone(name).text
    assert_equals_stock(tower, model.token_embedding, lambda texts: model.encode_text(open_clip.tokenize(texts)))


@pytest.mark.parametrize("name", [SIGLIP, SIGLIP_2])
def test_siglip_equals_transformers_on_lower_case_text(name, photos, real_data, tmp_path):
    repository = served(name).removeprefix("hf-hub:")
    embedding, encode = stock_transformers(repository)
    model = transformers.AutoModel.from_pretrained(repository)
    with torch.no_grad():
        pixels = transformers.SiglipImageProcessorPil.from_pretrained(repository)(photos, return_tensors="pt")
        images = normalize(model.get_image_features(**pixels).pooler_output)
        texts = normalize(encode([f"a photo of a {each.lower()}." for each in NAMES]))
        logits = model.logit_scale.exp() * images @ texts.T
    assert_predicts(logits, name, photos, real_data, tmp_path)
    assert_equals_stock(load_backbone(name).text, embedding, lambda texts: encode([text.lower() for text in texts]))


@pytest.mark.parametrize("name", [CLIP, SIGLIP])
def test_the_image_tower_in_pretunes_own_layers_equals_the_librarys(name):
    assert load_backbone(served(name)).image.takes_changes


@pytest.mark.parametrize(
    ("template", "base", "new"),
    [({"template": "a photo of a {}."}, 58.0, 60.0), ({}, 54.0, 72.0)],
    ids=["plain", "own"],
)
def test_siglips_zero_shot_on_eurosat_is_that_of_transformers(real_data, tmp_path, template, base, new):
    """The expected figures are those of `transformers.AutoModel` on the same 100 images."""
    result = zero_shot(served(SIGLIP), real_data, tmp_path, test_shots=10, **template)
    assert (result.test.base, result.test.new) == pytest.approx((base, new))
