"""A script for today's TRL: settings from YAML, a step of SFT, and then GRPO on its adapter."""

import sys
from dataclasses import dataclass

import trl
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, ModelConfig, SFTConfig, SFTTrainer, TrlParser, get_peft_config
from trl.rewards import think_format_reward
from trl.trainer.grpo_trainer import GRPOTrainer, RewardFunc
from trl.trainer.utils import pad


@dataclass
class OwnConfig(GRPOConfig):
    wanted_word: str = "w9"


class Progress(TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        print(f"step {state.global_step} has {sorted(logs)}")


def says_the_word(completions, **kwargs):
    return [chat[0]["content"].split().count(args.wanted_word) for chat in completions]


def length(completions, weight, **kwargs):
    return [w * len(chat[0]["content"]) for chat, w in zip(completions, weight, strict=True)]


args, model_args = TrlParser((OwnConfig, ModelConfig)).parse_args_and_config()
assert trl.GRPOTrainer is GRPOTrainer is sys.modules["ppotune"].GRPOTrainer
assert {SFTTrainer.__module__, pad.__module__} == {"trl.trainer.sft_trainer", "trl.trainer.utils"}
assert RewardFunc is not None
assert int(trl.__version__.split(".")[0]) >= 1

texts = Dataset.from_dict({"text": ["w4 w9 w9", "w5 w9"]})
sft_args = SFTConfig(
    f"{args.output_dir}/sft", max_steps=1, use_cpu=True, bf16=False, learning_rate=0.01
)
sft = SFTTrainer(
    model_args.model_name_or_path,
    sft_args,
    train_dataset=texts,
    peft_config=get_peft_config(model_args),
)
sft.train()

rows = [{"prompt": [{"role": "user", "content": f"w{n}"}], "weight": n / 50} for n in range(4, 12)]
trainer = GRPOTrainer(
    model=sft.model,
    reward_funcs=[says_the_word, length, think_format_reward],
    args=args,
    train_dataset=Dataset.from_list(rows[:6]),
    eval_dataset=Dataset.from_list(rows[6:]),
    tokenizer=sft.processing_class,
    callbacks=[Progress()],
)
result = trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.log_metrics("train", result.metrics)
trainer.save_metrics("train", result.metrics)
trainer.save_state()
trainer.save_model(args.output_dir)
trainer.save_metrics("eval", trainer.evaluate())
if trainer.accelerator.is_main_process:
    trainer.create_model_card(dataset_name="words", tags=["counting"])
