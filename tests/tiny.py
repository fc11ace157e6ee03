"""Tiny random models in every supported format, and a small data set that they can learn."""

import io
import json
import string

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from pretune.seeds import derive_seed

CLASSES = ["cat", "golden_retriever", "sea or lake", "river", "Annual Crop Land", "dog"]
TEN_CLASSES = [*CLASSES, "owl", "forest", "highway", "red fox"]


def _randomise(model):
    """Libraries start biases at 0 and norms at 1, which would hide a loader that forgot them."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.add_(0.1 * torch.randn_like(weight))
            if "logit_scale" in name:
                weight.fill_(3.0)
    return model.eval()


def write_open_clip(folder, *, seed=0, vision=None, text=None, **top):
    import open_clip

    config = {
        "embed_dim": 24,
        "vision_cfg": {"image_size": 16, "layers": 1, "width": 32, "head_width": 16, "patch_size": 8, **(vision or {})},
        "text_cfg": {"context_length": 32, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2, **(text or {})},
        **top,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.manual_seed(seed)
    model = _randomise(open_clip.create_model(f"local-dir:{folder}"))
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return f"local-dir:{folder}"


def write_timm(folder, architecture="vit_tiny_patch16_224", side=24):
    """By default it is built as DINOv2 is, and takes another size than the backbones."""
    import timm

    vit = {"img_size": side, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2, "init_values": 0.5}
    options = vit if architecture.startswith("vit") else {}
    about = {"input_size": [3, side, side], "interpolation": "bicubic", "mean": [0.4] * 3, "std": [0.3] * 3}
    config = {"architecture": architecture, "num_classes": 0, "model_args": options}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": about | {"num_classes": 0}}))
    torch.manual_seed(0)
    model = _randomise(timm.create_model(architecture, num_classes=0, **options))
    save_file(model.state_dict(), folder / "model.safetensors")
    return f"local-dir:{folder}"


def write_default_encoder(hub_cache):
    from pretune.backbone.names import hub_place

    repository, revision = hub_place("vit_small_patch14_dinov2.lvd142m")
    write_timm(hub_cache / f"models--{repository.replace('/', '--')}" / "snapshots" / revision)


def write_transformers_encoder(folder, kind="Dinov2Model"):
    import transformers

    model_class = getattr(transformers, kind)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
    side = 40 if kind == "Dinov2Model" else 16  # which resamples its positions
    torch.manual_seed(0)
    _randomise(model_class(model_class.config_class(**shape, image_size=side))).save_pretrained(folder)
    about = {"crop_size": {"height": 16, "width": 16}, "image_mean": [0.4] * 3, "image_std": [0.3] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(about))
    return f"local-dir:{folder}"


def write_transformers_clip(folder):
    import transformers
    from open_clip.tokenizer import SimpleTokenizer

    bpe = SimpleTokenizer()
    renamed = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    vocabulary = {renamed.get(token, token): index for token, index in bpe.encoder.items()}
    transformers.CLIPTokenizer(vocab=vocabulary, merges=list(bpe.bpe_ranks)).save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.CLIPConfig(**_towers(len(vocabulary)), projection_dim=24)
    _randomise(transformers.CLIPModel(config)).save_pretrained(folder)
    return f"local-dir:{folder}"


def write_transformers_siglip(folder, layers=2, positions=32):
    import sentencepiece
    import transformers

    model = io.BytesIO()
    corpus = [*(f"a photo of a {name.lower()}" for name in CLASSES), "the quick brown fox jumps over a lazy dog"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus * 5), model_writer=model, vocab_size=60, model_type="bpe", minloglevel=2,
        pad_id=0, eos_id=1, unk_id=2, bos_id=-1,
    )  # fmt: skip
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "spiece.model").write_bytes(model.getvalue())
    transformers.SiglipTokenizer(str(folder / "spiece.model")).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    torch.manual_seed(0)
    _randomise(transformers.SiglipModel(transformers.SiglipConfig(**_towers(60, layers, positions)))).save_pretrained(
        folder
    )
    return f"local-dir:{folder}"


def write_transformers_siglip2(folder):
    """Like Google's checkpoints, it asks for lower case from a tokenizer that ignores the request."""
    import transformers

    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\u2581", *string.ascii_letters, *string.digits, "."]
    options = {"add_bos_token": False, "add_eos_token": True, "padding_side": "right", "do_lower_case": True}
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.GemmaTokenizer(vocab=vocabulary, merges=[], **options).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 16, "width": 16}, resample=2).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.SiglipConfig(**_towers(len(tokens), positions=48))
    _randomise(transformers.SiglipModel(config)).save_pretrained(folder)
    return f"local-dir:{folder}"


def _towers(vocabulary, layers=2, positions=32):
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": layers, "num_attention_heads": 2}
    return {
        "text_config": {**tower, "vocab_size": vocabulary, "max_position_embeddings": positions},
        "vision_config": {**tower, "image_size": 16, "patch_size": 8},
    }


def write_images(folder, classes=CLASSES, seed=0):
    """Write CoOp's layout: each class is a colour under noise, with 8 train, 6 val and 6 test images."""
    generator = np.random.default_rng(seed)
    split = {"train": [], "val": [], "test": []}
    for label, name in enumerate(classes):
        colour = generator.uniform(40, 215, 3)
        (folder / "images" / str(label)).mkdir(parents=True)
        for index, part in enumerate(["train"] * 8 + ["val"] * 6 + ["test"] * 6):
            pixels = colour + generator.normal(0, 25, 3) + generator.normal(0, 25, (20, 28, 3))
            Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(folder / "images" / f"{label}/{index}.png")
            split[part].append([f"{label}/{index}.png", label, name])
    (folder / "split.json").write_text(json.dumps(split))
    return folder


def write_picture(path, label=0, seed=None):
    """Write a class's colour under noise, which differs from file to file."""
    generator = np.random.default_rng(derive_seed(label, path.name) if seed is None else seed)
    pixels = np.random.default_rng(label).uniform(40, 215, 3) + generator.normal(0, 25, (12, 18, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(path)
    return path


def write_folders(folder, sizes, prefix=""):
    for label, (name, size) in enumerate(sizes.items()):
        for index in range(size):
            write_picture(folder / name / f"{prefix}{index}.png", label)
    return folder


def scene(seed, size=(128, 96)):
    """Return a picture with detail at every scale, as a photo has."""
    generator = np.random.default_rng(seed)
    layers = (generator.normal(0, 22, (size[1] // step + 2, size[0] // step + 2)) for step in (3, 6, 12, 24))
    light = sum(np.asarray(Image.fromarray(each.astype("float32")).resize(size, Image.BICUBIC)) for each in layers)
    return Image.fromarray((light[..., None] + generator.uniform(90, 165, 3)).clip(0, 255).astype("uint8"))
