"""What a key stands for, where a setting and a plugin's parameter share a name, and help with an unknown key."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

from pretune.config.settings import SETTINGS
from pretune.features.needs import VARIED

PARAMETER_PREFIX, SETTING_PREFIX = "parameters.", "settings."

_OF_THE_FIRST_RELEASE = (
    "asha augment backbone base_classes class_names concurrency confirm cuda_graphs data extends frames parameters "
    "plugins precision protocol resize resources sampler seed seeds select_on shots skip_broken storage test_shots "
    "time_limit trials val_shots views"
)
RESERVED = frozenset(_OF_THE_FIRST_RELEASE.split())
"""No parameter may have one of these names. They never grow in number, so that no release breaks a plugin."""

# What the papers' code, Optuna, Ray and torch call things, in lower case and without punctuation.
_FIELDS_WORDS = {
    "lr": "learningrate baselr initlr optimlr",
    "context_length": "nctx numctx ctxlen ctxlength promptlength ncontext numtokens ntokens nctxtext",
    "init": "ctxinit contextinit promptinit initprompt",
    "class_position": "ctp classtokenposition tokenposition",
    "epochs": "epoch maxepoch maxepochs numepochs nepochs",
    "batch_size": "bs batch trainbatchsize",
    "weight_decay": "wd l2",
    "optimizer": "optim opt optimiser",
    "regularizer": "regulariser reg loss",
    "regularizer_weight": "w lambda lam lambd lossweight",
    "depth": "promptdepth promptdepthtext promptdepthvision",
    "method": "trainer algorithm algo",
    "backbone": "model modelname arch architecture pretrained clipmodel",
    "data": "dataset datasets root datadir datapath dataroot",
    "shots": "numshots nshots nshot kshot k shot",
    "trials": "ntrials numtrials numsamples maxtrials",
    "base_classes": "subsampleclasses",
    "sampler": "searchalg searcher",
    "asha": "pruner scheduler earlystopping",
    "concurrency": "njobs maxconcurrenttrials maxconcurrent workers numworkers",
    "time_limit": "timeout timebudgets timebudget",
    "objective": "metric",
    "precision": "prec dtype amp fp16",
    "seed": "randomseed randomstate",
    "augment": "transforms augmentation aug",
    "parameters": "params hyperparameters paramspace searchspace space",
    "columns.path": "pathcolumn imagecolumn",
    "columns.label": "labelcolumn",
    "columns.split": "splitcolumn",
}
_LACKING = {
    "csc": "pretune has no class-specific context, which could not read new classes. For class-aware prompts, use "
    "method: tcp.",
    "momentum": "SGD's momentum is fixed, as published. optimizer chooses another optimiser.",
    "out": "That is a flag of the command: --out DIR.",
    "outputdir": "That is a flag of the command: --out DIR.",
}


def key_of(parameter: str) -> str:
    """Return a parameter's key in a map that has the settings too."""
    return PARAMETER_PREFIX + parameter if parameter in SETTINGS and parameter not in VARIED else parameter


def keyed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {key_of(name): value for name, value in parameters.items()}


def as_setting(key: str) -> str:
    """Return what `--set` takes for a setting, whatever parameters there are."""
    return SETTING_PREFIX + key if key in SETTINGS and key not in RESERVED else key


def apart_from(parameters: Collection[str], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings as users see them beside these parameters, each of which keeps its plain name."""
    return {as_setting(key) if key in parameters else key: value for key, value in settings.items()}


def advice_for(typed: str, known: Collection[str]) -> str:
    """Return a sentence that offers the likeliest key. The papers' code writes `TRAINER.COOP.N_CTX`."""
    word = re.sub(r"[\W_]", "", typed.rpartition(".")[2].lower())
    if word in _LACKING:
        return _LACKING[word]
    names = {other: key for key, others in _FIELDS_WORDS.items() if key in known for other in others.split()}
    names |= {key.replace("_", "").lower(): key for key in known}
    if close := difflib.get_close_matches(word, names, n=1, cutoff=0.7):
        return f"Did you mean '{names[close[0]]}'?"
    [nearest] = difflib.get_close_matches(word, known, n=1, cutoff=0)
    return f"The nearest is '{nearest}', and 'pretune search --help' lists them all."
