"""Sampling from a hybrid model: ppotune's decode loop beside transformers' `generate`.

    python benchmarks/hybrid.py [--rounds 2] [--longest 128] [--typical 64]

The model has Qwen3.5's proportions, about 100M parameters and random weights. It stops with a
constant chance, so that the lengths of the 8 responses to each of 4 prompts are uneven.
"""

import argparse
import time

import torch
import transformers as hf
from tokenizers import Tokenizer, models

from ppotune import PPOConfig, PPOTrainer, set_seed

VOCABULARY, PROMPTS, GROUP = 65536, 4, 8
SHAPE = {
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 12,
    "layer_types": (3 * ["linear_attention"] + ["full_attention"]) * 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
SAMPLERS = {"generate": ["decode_loop"], "decode loop": []}


def trainer_for(model, disabled):
    words = Tokenizer(models.WordLevel({"<eos>": 0}, unk_token="<eos>"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
    config = PPOConfig(
        batch_size=PROMPTS * GROUP,
        advantage_estimator="grpo",
        use_reference=False,
        init_kl_coef=0,
        disabled_fast_paths=disabled,
    )
    return PPOTrainer(config, model, None, tokenizer)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--longest", type=int, default=128, help="the most tokens in a response")
    parser.add_argument("--typical", type=int, default=64, help="one over the chance to stop")
    given = parser.parse_args()

    set_seed(0)
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model("qwen3_5_text", **SHAPE))
    trainers = {name: trainer_for(model, disabled) for name, disabled in SAMPLERS.items()}
    stops = list(range(VOCABULARY // given.typical))
    options = {"do_sample": True, "top_k": 0, "eos_token_id": stops, "return_prompt": False}
    tokens, seconds = dict.fromkeys(SAMPLERS, 0), dict.fromkeys(SAMPLERS, 0.0)
    # The first round warms up. The samplers take turns, so that a busy machine slows both.
    for number in range(given.rounds + 1):
        prompts = [torch.randint(len(stops), VOCABULARY, (60 + 3 * n,)) for n in range(PROMPTS)]
        queries = [prompt for prompt in prompts for _ in range(GROUP)]
        for name, trainer in trainers.items():
            start = time.perf_counter()
            responses = trainer.generate(
                queries, max_new_tokens=given.longest if number else 2, **options
            )
            if number:
                seconds[name] += time.perf_counter() - start
                tokens[name] += sum(map(len, responses))

    print(f"{model.num_parameters() / 1e6:.0f}M parameters on {model.device}")
    speeds = {name: tokens[name] / seconds[name] for name in SAMPLERS}
    for name, speed in speeds.items():
        print(f"{name}: {tokens[name]} tokens in {seconds[name]:.1f} s, {speed:.0f} a second")
    print(f"{speeds['decode loop'] / speeds['generate']:.2f} times as fast")


if __name__ == "__main__":
    main()
