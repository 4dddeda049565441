"""A script with the habits of TRL 0.11 and transformers 4, for `ppotune run`."""

import sys

import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, pipeline
from trl import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer, create_reference_model
from trl.core import LengthSampler, respond_to_batch
from trl.import_utils import is_npu_available, is_peft_available
from trl.models import SUPPORTED_ARCHITECTURES
from trl.trainer import AdaptiveKLController

policy_name, judge_name, output = sys.argv[1:]
assert (__name__, trl.PPOTrainer.__module__) == ("__main__", "ppotune.trainer")
assert is_peft_available()
assert not is_npu_available()

old = {"use_auth_token": False, "resume_download": True}
base = AutoModelForCausalLM.from_pretrained(
    policy_name, load_in_8bit=False, use_flash_attention_2=False, **old
)
assert AutoModelForCausalLM.from_pretrained(policy_name, load_in_8bit=True).is_quantized
tokenizer = AutoTokenizer.from_pretrained(policy_name, **old)
model = AutoModelForCausalLMWithValueHead.from_pretrained(base)
assert isinstance(model, SUPPORTED_ARCHITECTURES)
trainer = PPOTrainer(PPOConfig(batch_size=8), model, create_reference_model(model), tokenizer)
assert isinstance(trainer.kl_ctl, AdaptiveKLController)

judge = pipeline("sentiment-analysis", judge_name, use_auth_token=False)
queries = [torch.tensor([token, 9]) for token in range(1, 9)]
options = GenerationConfig(do_sample=True, top_k=0, top_p=1.0, min_length=-1).to_dict()
responses = trainer.generate(queries, LengthSampler(2, 6), return_prompt=False, **options)
texts = [f"w{token}" for token in range(1, 9)]
verdicts = judge(texts, return_all_scores=True, function_to_apply="none")
assert {(low["label"], high["label"]) for low, high in verdicts} == {("NEGATIVE", "POSITIVE")}
assert len({low["score"] > high["score"] for low, high in verdicts}) == 2
assert len(pipeline("sentiment-analysis", judge_name, return_all_scores=True)("w1")[0]) == 2
assert judge("w1")[0].keys() == {"label", "score"}

trainer.step(queries, responses, [torch.tensor(each[1]["score"]) for each in verdicts])
assert respond_to_batch(model, queries[0][None].to(trainer.current_device)).shape == (1, 20)
trainer.save_pretrained(output)

try:
    import trl.absent
except ImportError as refusal:
    print(refusal)
