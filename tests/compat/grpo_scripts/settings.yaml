use_peft: true
lora_r: 4
lora_target_modules: [q_proj, v_proj]

wanted_word: w10
num_train_epochs: 1
num_generations: 4
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
max_completion_length: 6
learning_rate: 1.0e-2
beta: 0.04
reward_weights: [1.0, 0.5, 0.1]
scale_rewards: false
logging_steps: 1
log_completions: true
num_completions_to_print: 1
save_strategy: epoch
report_to: [tensorboard]

bf16: true
use_vllm: true
gradient_checkpointing: true
gradient_checkpointing_kwargs:
  use_reentrant: false

# TRL has dropped these.
warmup_ratio: 0.3
max_prompt_length: 64
evaluation_strategy: epoch
overwrite_output_dir: true
vllm_device: auto
