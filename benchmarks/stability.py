"""Check that what a toy model has learnt under the defaults of `train` stays learnt.

python benchmarks/stability.py wild    # one wild score among 1,280, under each estimator
python benchmarks/stability.py turns   # a hundred more iterations on a task of two turns
"""

import argparse
import logging
import random
import warnings
from itertools import count
from statistics import fmean
from tempfile import TemporaryDirectory

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import ppotune

ESTIMATORS = ("gae", "grpo", "rloo", "reinforce++")
WILD_SCORES = (-100, 1e9)
TEMPLATE = (
    "{% for m in messages %}{{ 'w2' if m.role == 'user' else 'w3' }} {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}w3 {% endif %}"
)


def train(seed, prompts, reward, template=None, **settings):
    """The log of a run of a random model with two layers and 64 words, which never stops early."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes))
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(64)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    settings |= {
        "tokenizer": hf.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template),
        "generation_kwargs": {"eos_token_id": -1},
        "seed": seed,
    }
    quiet = {"eval_size": 0, "progress": False, "checkpoint_minutes": 0}
    with TemporaryDirectory() as folder:
        return ppotune.train(model, prompts, reward, output_dir=folder, **quiet | settings).metrics


def final_reward(estimator, seed, wild=None, iterations=40):
    """The reward is the share of words from w48 on. One score of the fifth batch is `wild`."""
    calls = count(1)

    def reward(output_ids):
        scores = [fmean(token >= 48 for token in ids) for ids in output_ids]
        return [wild, *scores[1:]] if next(calls) == 5 and wild else scores

    settings = {"advantage_estimator": estimator, "iterations": iterations, "max_new_tokens": 6}
    lines = train(seed, [f"w{n}" for n in range(1, 31)], reward, **settings)
    return fmean(line["reward"] for line in lines[-5:])


class Secret:
    """A first word from w32 on gets one of two secrets, and the second word must tell which."""

    def reset(self):
        self.secret, self.has_asked = random.choice(["w10", "w20"]), False

    def step(self, response):
        is_high = int(response.strip()[1:]) >= 32
        if self.has_asked:
            return None, float(is_high == (self.secret == "w20")), True
        self.has_asked = True
        return self.secret, 0.0, not is_high


def after_learning(seed):
    """When ten iterations first average over 0.9, and the averages of each ten of the next 100."""
    rewards, learnt_at = [], []

    def is_over(metrics):
        rewards.append(metrics["reward"])
        if not learnt_at and len(rewards) >= 10 and fmean(rewards[-10:]) > 0.9:
            learnt_at.append(len(rewards))
        return bool(learnt_at) and len(rewards) == learnt_at[0] + 100

    settings = {"max_new_tokens": 1, "init_kl_coef": 0, "iterations": 400, "callbacks": [is_over]}
    train(seed, ["w5"], None, TEMPLATE, env=Secret, **settings)
    start = learnt_at[0] if learnt_at else None
    return start, [fmean(rewards[n : n + 10]) for n in range(len(rewards) - 100, len(rewards), 10)]


def wild():
    yield ["Estimator", "No wild score", *(f"One of {score:g}" for score in WILD_SCORES)]
    for estimator in ESTIMATORS:
        means = (
            fmean(final_reward(estimator, s, w) for s in range(3)) for w in (None, *WILD_SCORES)
        )
        yield [f"`{estimator}`", *(f"{mean:.2f}" for mean in means)]


def turns():
    yield ["Seed", "Learnt at iteration", "Lowest since", "A hundred iterations later"]
    for seed in range(6):
        start, later = after_learning(seed)
        yield [str(seed), str(start or "never"), f"{min(later):.2f}", f"{later[-1]:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", choices=("wild", "turns"))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for number, cells in enumerate({"wild": wild, "turns": turns}[parser.parse_args().table]()):
        print(
            f"| {' | '.join(cells)} |" + ("" if number else "\n|" + "---|" * len(cells)), flush=True
        )
