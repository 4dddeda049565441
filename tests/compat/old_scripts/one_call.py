"""A script in trlX's style, for `ppotune run`."""

import sys

import trlx
from trlx.data.configs import TRLConfig
from trlx.data.default_configs import default_ppo_config
from trlx.models.modeling_ppo import PPOConfig

model, output = sys.argv[1:]
changes = {"train.total_steps": 2, "train.checkpoint_dir": f"{output}/ckpts", "train.tracker": None}
config = TRLConfig.update(default_ppo_config().to_dict(), changes)
config.tokenizer.tokenizer_path = model
config.method.num_rollouts = 4
assert isinstance(config.method, PPOConfig)

trainer = trlx.train(
    model,
    reward_fn=lambda samples, **kwargs: [sample.count("w5") for sample in samples],
    prompts=["w1 w2", "w3"],
    config=config,
)
trainer.accelerator.unwrap_model(trainer.model).save_pretrained(output)
