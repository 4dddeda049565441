"""Makes a response to a chat end where the chat template ends a turn."""

from ppotune.data.chat_checks import is_rendered
from ppotune.data.chat_template import ChatRenderer
from ppotune.envs.chat_format import ChatFormat
from ppotune.models.generation_config import token_ids
from ppotune.run.components import RunComponents

_SHAPE_A_TURN = ("chat_template", "tools")


def stop_at_end_of_turn(parts: RunComponents) -> None:
    """Add the chat template's closing token to the model's stop tokens, which may lack it."""
    config, render = parts.policy.pretrained_model.generation_config, ChatRenderer(parts.tokenizer)
    stop_ids = token_ids(config.eos_token_id)
    if not parts.tokenizer.chat_template or min(stop_ids, default=0) < 0:
        return
    kinds = [{"tools": each.schemas} if each.schemas else {} for each in parts.environments or ()]
    for prompt in parts.prompts.examples + (parts.eval_prompts or parts.prompts).examples:
        if not isinstance(prompt.content, str) or is_rendered(parts.tokenizer, prompt.content):
            kinds.append({k: v for k, v in prompt.template_options.items() if k in _SHAPE_A_TURN})
    closing = [each for kind in kinds for each in ChatFormat(render, (), kind).closing_ids()]
    if missing := [each for each in dict.fromkeys(closing) if each not in stop_ids]:
        config.eos_token_id = stop_ids + missing
