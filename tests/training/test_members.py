"""A prompt of several members."""

from dataclasses import replace

import pytest
import torch

import pretune
from pretune.model.prompt import Prompt


def test_a_prompt_file_holds_several_members_and_is_not_run_as_if_it_had_one(make_trainer, tmp_path):
    prompts = [make_trainer(method=method).prompt() for method in ("coop", "cocoop")]
    (tmp_path / "prompt").write_bytes(replace(prompts[0], members=[each.member for each in prompts]).to_bytes())
    for member, prompt in zip(Prompt.load(tmp_path / "prompt").members, prompts, strict=True):
        assert (member.params, member.parts) == (prompt.params, prompt.parts)
        torch.testing.assert_close(member.tensors, prompt.tensors)
    with pytest.raises(pretune.InputError, match="averages 2"):
        pretune.load_prompt(tmp_path / "prompt")
