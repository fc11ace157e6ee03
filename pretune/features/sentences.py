"""Class names as the text tower reads them."""

from collections.abc import Mapping, Sequence

from pretune.backbone.tokenizer import Ids, Tokenizer
from pretune.data.classes import alike_warnings, words
from pretune.errors import InputError, bullets, some


def template_sentences(template: str, classes: Sequence[str], tokenizer: Tokenizer) -> list[Ids]:
    sentences = [tokenizer.encode(template.replace("{}", words(name))) for name in classes]
    return fitting(sentences, classes, tokenizer, f"the template '{template}'", "the template")


def description_sentences(descriptions: Mapping[str, Sequence[str]], tokenizer: Tokenizer) -> list[Ids]:
    """Return those of all the classes in one list, or refuse those that are too long. None is ever cut."""
    listed = [(name, text, tokenizer.encode(text)) for name, texts in descriptions.items() for text in texts]
    too_long = [
        f"{name}: {len(ids)} tokens in '{text[:40]}...'" for name, text, ids in listed if len(ids) > tokenizer.capacity
    ]
    if too_long:
        raise InputError(
            f"descriptions: the backbone reads at most {tokenizer.capacity} tokens, and these need more. "
            f"Split each into several entries of its class's list:{bullets(too_long, 10)}"
        )
    return [ids for _, _, ids in listed]


def name_warnings(classes: Sequence[str], tokenizer: Tokenizer) -> list[str]:
    """Point out the names that the model cannot read, or cannot tell apart."""
    tokens = {name: tokenizer.encode_continuation(f" {words(name)}") for name in classes}
    warnings = alike_warnings(classes, tokens.__getitem__)
    if unread := [f"'{name}'" for name, ids in tokens.items() if not ids or tokenizer.unknown in ids]:
        warnings.append(
            f"The backbone's vocabulary cannot spell all of {some(unread)}. "
            "Give English words, or use a multilingual backbone."
        )
    if not tokenizer.cleans and (misread := [f"'{name}'" for name in classes if _needs_cleaning(name, tokenizer)]):
        warnings.append(
            f"This goes on reading names as typed, as the release that began it did, but the backbone was not trained "
            f"on text such as {some(misread)}. A new search or training prepares names as its makers do."
        )
    return warnings


def _needs_cleaning(name: str, tokenizer: Tokenizer) -> bool:
    return tokenizer.encode(tokenizer.clean(name)) != tokenizer.encode(name)


def fitting(sentences: list[Ids], classes: Sequence[str], tokenizer: Tokenizer, frame: str, remedy: str) -> list[Ids]:
    """Return the sentences, or refuse those that are too long. None is ever cut."""
    too_long = [
        f"{name}: {len(sentence)} tokens"
        for name, sentence in zip(classes, sentences, strict=True)
        if len(sentence) > tokenizer.capacity
    ]
    if too_long:
        raise InputError(
            f"The backbone reads at most {tokenizer.capacity} tokens, and with {frame} these classes need more. "
            f"Shorten {remedy}, or the names (class_names renames them):{bullets(too_long, 10)}"
        )
    return sentences
