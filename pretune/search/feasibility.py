"""Whether a backbone can run all of a space on some classes."""

from pretune.backbone.loading import Backbone
from pretune.config.space import Space
from pretune.data.selection import Selection
from pretune.prompts.parameter import Params
from pretune.prompts.plugins import check_plugin_encoders, plugin_parameters
from pretune.prompts.requirements import DECIDING, check_backbone
from pretune.prompts.sentences import fill_defaults, prompt_sentences, starting_tokens, template_sentences
from pretune.prompts.teacher import ensemble_templates

_WORDING = ("context_length", "init", "class_position", "template")


def check_configurations(space: Space, baselines: list[Params], selection: Selection, backbone: Backbone) -> None:
    """This tokenises every sentence that a trial can ask for, so workers need no tokenizer."""
    deciding, tokenizer = [*baselines, *space.corners(DECIDING)], backbone.text.tokenizer
    check_backbone(deciding, backbone)
    check_plugin_encoders([*baselines, *space.corners(plugin_parameters())], backbone.text.width)
    if any(params.get("ensemble") for params in deciding):
        for template in ensemble_templates():
            template_sentences(template, selection.classes.base, tokenizer)
    wordings = {
        tuple(params.get(name) for name in _WORDING): params
        for unfilled in (*baselines, *space.corners(_WORDING))
        for params in [fill_defaults(unfilled, tokenizer, selection.dataset.template)]
    }
    for params in wordings.values():
        prompt_sentences(params, selection.classes.names, tokenizer)
        if "init" in params:
            starting_tokens(params, tokenizer)
        if "template" in params:
            template_sentences(params["template"], selection.classes.names, tokenizer)
