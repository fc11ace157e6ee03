"""Every sentence that a space can ask of the tokenizer."""

from pretune.backbone.tokenizer import Tokenizer
from pretune.data.selection import Selection
from pretune.prompts.parameter import Params
from pretune.prompts.sentences import fill_defaults, prompt_sentences, starting_tokens, template_sentences
from pretune.search.space import Space

_WORDING = ("context_length", "init", "class_position", "template")


def check_wording(space: Space, configurations: list[Params], selection: Selection, tokenizer: Tokenizer) -> None:
    """Tokenise all that the space and these configurations can ask for, so that no trial finds it too long."""
    wordings = {
        tuple(params.get(name) for name in _WORDING): params
        for unfilled in (*configurations, *space.corners(_WORDING))
        for params in [fill_defaults(unfilled, tokenizer, selection.dataset.template)]
    }
    for params in wordings.values():
        prompt_sentences(params, selection.classes.names, tokenizer)
        if "init" in params:
            starting_tokens(params, tokenizer)
        if "template" in params:
            template_sentences(params["template"], selection.classes.names, tokenizer)
