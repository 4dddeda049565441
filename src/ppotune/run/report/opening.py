"""The lines with which a run says what it is about to do."""

from ppotune.engine_config import FastPath
from ppotune.run.components import RunComponents
from ppotune.training.engine import Engine


def opening_lines(parts: RunComponents, engine: Engine) -> list[str]:
    settings, model = parts.settings, parts.policy.pretrained_model
    if parts.policy.is_peft_model:
        trained = f"a {model.active_peft_config.peft_type.value} adapter".replace("LORA", "LoRA")
    elif settings.num_layers_unfrozen is not None:
        trained = f"the top {settings.num_layers_unfrozen} blocks"
    else:
        trained = "the weights"
    rate = "a steered rate" if settings.steers_rate else f"a rate of {settings.learning_rate:g}"
    baseline = "a critic" if settings.has_critic else "no critic"
    baseline += f", groups of {settings.group_size}" * (settings.group_size > 1)
    kl = (
        f"a KL coefficient of {settings.init_kl_coef:g}"
        if settings.has_reference
        else "no reference"
    )
    if parts.teacher:
        kl += f"; a teacher, {'alone' if parts.teacher.is_the_reward else 'beside the reward'}"
    count = "a stream of" if parts.prompts.stream else f"{len(parts.prompts):,}"
    form = "chats, through the chat template" if parts.is_chat else "prompts of plain text"
    turns = f" in each of {settings.max_turns} turns" * bool(parts.environments)
    evaluation = (
        f"{len(parts.eval_prompts):,} for evaluation" if parts.eval_prompts else "no evaluation"
    )
    sampler = "ppotune" if FastPath.DECODE_LOOP in engine.fast_paths else "transformers' generate"
    unit = "updates" if parts.counts_updates else "iterations"
    return [
        f"Training:  {trained} of {settings.model or type(model).__name__} "
        f"({engine.trained_weights:,} numbers), at {rate}",
        f"Estimator: {settings.estimator_name}, with {baseline} and {kl}",
        f"Prompts:   {count} {form}; {evaluation}",
        f"Responses: up to {settings.max_new_tokens:,} tokens{turns}, sampled by "
        f"{'a vLLM server' if settings.sampler_url else sampler} on {engine.device}",
        f"Length:    {settings.length:,} {unit}, in batches of {settings.global_batch_size:,}",
    ]
