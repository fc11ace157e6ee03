"""The sentence that the text tower reads for each class, as token ids and context slots."""

from collections.abc import Sequence

from pretune.backbone.text_tower import slot
from pretune.backbone.tokenizer import Ids, Tokenizer
from pretune.data.classes import alike_warnings, words
from pretune.errors import InputError, bullets, some
from pretune.prompts.context import PHRASE, RANDOM
from pretune.prompts.parameter import Params


def fill_defaults(params: Params, tokenizer: Tokenizer, template: str | None) -> Params:
    """Fill in the parameters whose defaults come from the backbone and from the data."""
    filled = dict(params)
    if filled.get("context_length", 0) is None:
        filled["context_length"] = len(_phrase(params["init"], tokenizer) or tokenizer.encode(PHRASE))
    if filled.get("template", "") is None:
        filled["template"] = template
    return filled


def starting_tokens(params: Params, tokenizer: Tokenizer) -> Ids:
    """Return the tokens that the context starts from, or none for a random start.

    As in PRE, a context longer than its phrase is padded in front with `X`.
    """
    phrase, length = _phrase(params["init"], tokenizer), params["context_length"]
    padding = tokenizer.encode_continuation(" X") * length
    return (padding + phrase[:length])[-length:] if phrase else ()


def prompt_sentences(params: Params, classes: Sequence[str], tokenizer: Tokenizer) -> list[Ids]:
    """Return a configuration's sentences. What a short context leaves of its phrase stays as frozen text."""
    if params["method"] == "zeroshot":
        return template_sentences(params["template"], classes, tokenizer)
    length = params["context_length"]
    context = (*map(slot, range(length)), *_phrase(params["init"], tokenizer)[length:])
    if params["class_position"] == "end":
        sentences = [context + tokenizer.encode_continuation(f" {words(name)}.") for name in classes]
    else:
        before = length // 2 if params["class_position"] == "middle" else 0
        after = context[before:] + tokenizer.encode_continuation(".")
        sentences = [context[:before] + tokenizer.encode_continuation(f" {words(name)}") + after for name in classes]
    return _fitting(sentences, classes, tokenizer, f"a context of {len(context)} tokens", "context_length and init")


def template_sentences(template: str, classes: Sequence[str], tokenizer: Tokenizer) -> list[Ids]:
    sentences = [tokenizer.encode(template.replace("{}", words(name))) for name in classes]
    return _fitting(sentences, classes, tokenizer, f"the template '{template}'", "the template")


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


def _phrase(init: str, tokenizer: Tokenizer) -> Ids:
    if init.lower() == RANDOM:
        return ()
    if not (phrase := tokenizer.encode(words(init))):
        raise InputError(f"init: this backbone's tokenizer leaves nothing of '{init}'. Give words, or {RANDOM}.")
    return phrase


def _fitting(sentences: list[Ids], classes: Sequence[str], tokenizer: Tokenizer, frame: str, remedy: str) -> list[Ids]:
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
