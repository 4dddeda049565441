"""What the settings of TRL, verl and transformers are called here, for error messages."""

# Each text begins with the name of our setting.
_THEIR_NAMES = {
    "epochs": "num_epochs num_train_epochs total_epochs",
    "iterations": "max_steps total_training_steps",
    "samples_per_prompt": "num_generations n group_size rloo_k",
    "eval_samples_per_prompt": "num_generations_eval",
    "init_kl_coef (with adap_kl_ctrl=False to keep it fixed)": "beta kl_coef kl_loss_coef",
    "kl_in_loss": "use_kl_loss",
    "kl_penalty": "kl_loss_type kl_estimator",
    "ppo_epochs": "num_iterations num_ppo_epochs",
    "batch_size (counted in responses, on each rank)": (
        "per_device_train_batch_size train_batch_size generation_batch_size"
    ),
    "mini_batch_size (counted in responses, on each rank)": "ppo_mini_batch_size",
    "token_budget": "ppo_max_token_len_per_gpu ppo_micro_batch_size_per_gpu",
    "max_new_tokens": "max_completion_length max_response_length response_length max_tokens",
    "max_prompt_tokens": "max_prompt_length",
    "cliprange": "epsilon clip_ratio clip_ratio_low",
    "cliprange_high": "epsilon_high clip_ratio_high",
    "loss_averaging (or policy_loss)": "loss_type loss_agg_mode",
    'policy_loss="gspo"': "importance_sampling_level",
    "scale_by_group_std": "scale_rewards norm_adv_by_std_in_grpo",
    "advantage_estimator": "adv_estimator algorithm",
    "mask_unfinished": "mask_truncated_completions",
    "unfinished_penalty": "missing_eos_penalty",
    "dynamic_sampling": "filter_groups",
    "entropy_coef": "entropy_coeff",
    "learning_rate": "lr",
    "schedule": "lr_scheduler_type warmup_style",
    "warmup (in iterations, or as a share of them)": "warmup_steps warmup_ratio lr_warmup_steps",
    "critic_warmup_steps": "critic_warmup",
    "max_grad_norm": "grad_clip",
    "optimizer": "optim",
    "optimizer_kwargs (as one of its keys)": "weight_decay adam_beta1 adam_beta2 adam_epsilon",
    "generation_kwargs (as one of its keys)": "top_p top_k min_p repetition_penalty do_sample",
    "stop_sequences": "stop stop_strings",
    "model": "model_name_or_path",
    "dtype": "torch_dtype bf16 fp16",
    "lora": "use_peft",
    "lora_rank": "lora_r",
    "lora_targets": "lora_target_modules target_modules",
    "tokenizer": "processing_class",
    "prompts": "train_dataset dataset dataset_name train_files",
    "eval_prompts": "eval_dataset val_files",
    "prompt_column": "prompt_key",
    "truncation_side": "truncation",
    "reward": "reward_funcs reward_fn custom_reward_function",
    "max_turns": "max_tool_calling_iterations max_assistant_turns",
    "sampler_url": "use_vllm vllm_server_base_url",
    "eval_every": "eval_steps test_freq",
    "checkpoint_every": "save_steps save_freq",
    "keep_checkpoints": "save_total_limit max_actor_ckpt_to_keep",
    "resume": "resume_from_checkpoint resume_mode",
    "output_dir": "default_local_dir",
    "log_with": "report_to logger",
    "exp_name": "run_name experiment_name",
    "tracker_project_name": "project_name",
}
_OUR_NAMES = {name: ours for ours, names in _THEIR_NAMES.items() for name in names.split()}


def hint_for(name: str, known: list[str]) -> str | None:
    """How to say another library's setting here. verl's may come with their dotted path."""
    last = name.rpartition(".")[2]
    if last == "lora_dropout":
        return "Dropout is always off, since the update must see the policy that sampled."
    ours = last if last in known else _OUR_NAMES.get(last, "")
    return f"Here that is {ours}." if ours.replace("=", " ").partition(" ")[0] in known else None
