"""Prompted towers written the slow, obvious way on the stock libraries' layers: one image, and every position."""

import open_clip
import torch
import transformers
from torch.nn.functional import normalize

from pretune.features.images import Images
from pretune.parts.core.arguments import Batch
from pretune.parts.core.part import Part


class OpenClip:
    def __init__(self, name):
        self.model = open_clip.create_model(name).eval().requires_grad_(False)
        self.words, self.positions = self.model.token_embedding.weight, self.model.positional_embedding
        self.text_layers = [
            lambda x, block=block: block(x, attn_mask=torch.full([x.shape[1]] * 2, -torch.inf).triu(1))
            for block in self.model.transformer.resblocks
        ]
        self.image_layers = self.model.visual.transformer.resblocks

    def read_text(self, x, end):
        return self.model.ln_final(x[end]) @ self.model.text_projection

    def embed(self, pixels, prompts):
        visual = self.model.visual
        x = torch.cat([visual.class_embedding[None], visual.conv1(pixels).flatten(1).T]) + visual.positional_embedding
        return visual.ln_pre(torch.cat([x, prompts]))

    def read_image(self, x):
        return self.model.visual.ln_post(x[0]) @ self.model.visual.proj


class Siglip:
    def __init__(self, name):
        self.model = transformers.SiglipModel.from_pretrained(name.partition(":")[2]).eval().requires_grad_(False)
        self.text, self.vision = self.model.text_model, self.model.vision_model
        self.words = self.text.embeddings.token_embedding.weight
        self.positions = self.text.embeddings.position_embedding.weight
        self.text_layers, self.image_layers = (
            [lambda x, layer=layer: layer(x, None) for layer in tower.encoder.layers]
            for tower in (self.text, self.vision)
        )

    def read_text(self, x, end):
        return self.text.head(self.text.final_layer_norm(x[-1]))

    def embed(self, pixels, prompts):
        return torch.cat([self.vision.embeddings(pixels[None])[0], prompts])

    def read_image(self, x):
        return self.vision.head(self.vision.post_layernorm(x[None]))[0]


def through(layer, depth, x, inserted, place, earlier):
    """Run a layer with any of MMRL's tokens at that place. Return the other tokens, and then those."""
    if inserted is None or depth < inserted[0]:
        return layer(x[None])[0], None
    tokens = inserted[1][depth - inserted[0]]
    if earlier is not None:
        tokens = inserted[2] * tokens + (1 - inserted[2]) * earlier
    before, own, after = layer(torch.cat([x[:place], tokens, x[place:]])[None])[0].tensor_split(
        [place, place + len(tokens)]
    )
    return torch.cat([before, after]), own


def image_tokens(stock, pixels, prompts, inserted=None):
    return image_and_inserted_tokens(stock, pixels, prompts, inserted)[0]


def image_and_inserted_tokens(stock, pixels, prompts, inserted):
    count = 0 if prompts is None else prompts.shape[1]
    x = stock.embed(pixels, prompts[0] if count else torch.zeros(0))
    patches, own = len(x) - count, None
    for depth, layer in enumerate(stock.image_layers):
        if count and 1 <= depth < len(prompts):
            x = torch.cat([x[:patches], prompts[depth]])
        x, own = through(layer, depth, x, inserted, int(isinstance(stock, OpenClip)), own)
    return x[:patches], own


def image_feature(stock, frames, prompts=None, inserted=None):
    return normalize(sum(stock.read_image(image_tokens(stock, frame, prompts, inserted)) for frame in frames), dim=0)


def text_feature(stock, frame, sentence, context=None, deep=None, own=None, inserted=None):
    ids = [*frame.start, *sentence, frame.end]
    end, ids = len(ids) - 1, ids + [frame.pad] * (frame.positions - len(ids))
    x = torch.stack([context[-1 - token] if token < 0 else stock.words[token] for token in ids]) + stock.positions
    left = None
    for depth, layer in enumerate(stock.text_layers):
        vectors = deep[depth - 1] if deep is not None and 1 <= depth <= len(deep) else None
        if own is not None and depth == own[0]:
            vectors = own[1]
        if vectors is not None:
            x = torch.stack([vectors[-1 - token] if token < 0 else row for token, row in zip(ids, x, strict=True)])
        x, left = through(layer, depth, x, inserted, len(frame.start), left)
    return stock.read_text(x, end)


def class_vectors(stock, frame, parts, names):
    """Return TCP's layer and vectors for each class."""
    for part in (part for part in parts if part.replacements().class_vectors):
        first, _, second, _ = part.weights
        sentences = [frame.encode(part.template.format(name.replace("_", " "))) for name in names]
        hidden = first(normalize(torch.stack([text_feature(stock, frame, each) for each in sentences])))
        tokens = second(hidden * torch.sigmoid(1.702 * hidden))
        return [(part.tcp_layer - 1, each.view(-1, stock.words.shape[1])) for each in tokens]
    return [None] * len(names)


def forward(stock, backbone, parts, vectors, names, clips, inserted=None):
    """Return unit image features, unit text features for each image, and logits."""
    frame, images, texts, inserted = backbone.text.tokenizer, [], [], inserted or {}
    for clip in clips:
        frames, context = backbone.image.preprocess.normalise(torch.tensor(clip)), vectors.context
        for fusion in parts.having(Part.fuse):
            feature, tokens = image_feature(stock, frames), image_tokens(stock, frames[0], None)
            context = fusion.fuse(context, Batch(Images(feature[None].numpy(), None, [tokens.half().numpy()]), "cpu"))[
                0
            ]
        sentences = parts.sentences(names, frame)
        images.append(image_feature(stock, frames, vectors.vision, inserted.get("image")))
        pairs = zip(sentences, class_vectors(stock, frame, parts, names), strict=True)
        texts.append(
            torch.stack(
                [
                    text_feature(stock, frame, each, context, vectors.deep, own, inserted.get("text"))
                    for each, own in pairs
                ]
            )
        )
    image, text = torch.stack(images), normalize(torch.stack(texts), dim=-1)
    return image, text, stock.model.logit_scale.exp() * (image[:, None] * text).sum(dim=-1)
