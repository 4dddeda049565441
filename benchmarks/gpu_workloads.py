"""GRPO workloads for one GPU, on random weights in the shapes of Qwen2.5."""

import re
from dataclasses import dataclass, replace
from functools import cache

import torch
import transformers as hf
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers

from ppotune.engine_config import NF4

GB = 2**30
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAD, EOS = 0, 1
FIRST_WORD, LAST_WORD = 3, 500


def shape(width, feed_forward, blocks, heads, key_heads, vocabulary=151936, tied=True):
    return {
        "hidden_size": width,
        "intermediate_size": feed_forward,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
    }


@dataclass(frozen=True)
class Workload:
    shape: dict
    prompts: int
    group_size: int
    mean_response: int
    longest_response: int
    needs_gb: int
    lora: bool = False
    system_tokens: int = 64
    own_tokens: tuple[int, int] = (64, 192)

    @property
    def rows(self):
        return self.prompts * self.group_size

    @property
    def config(self):
        return hf.Qwen2Config(**self.shape, eos_token_id=EOS, pad_token_id=PAD, bos_token_id=None)

    def tiny(self):
        """To try the benchmark itself."""
        rows = {"prompts": 3, "group_size": 2, "mean_response": 6, "longest_response": 12}
        prompts = {"system_tokens": 2, "own_tokens": (5, 5)}
        return replace(self, shape=shape(64, 128, 2, 4, 2, 512), **rows, **prompts)

    def adapter(self):
        options = {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}
        return LoraConfig(r=16, lora_alpha=32, **options) if self.lora else None

    def draw_prompts(self, rng):
        system = list(range(FIRST_WORD, FIRST_WORD + self.system_tokens))

        def own():
            count = rng.randint(*self.own_tokens)
            return [rng.randrange(FIRST_WORD, LAST_WORD) for _ in range(count)]

        return [system + own() for _ in range(self.prompts)]

    def tokenizer(self):
        words = {f"w{token}": token for token in range(self.shape["vocab_size"])}
        core = Tokenizer(models.WordLevel(words, unk_token="w2"))
        core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return hf.PreTrainedTokenizerFast(
            tokenizer_object=core,
            pad_token=f"w{PAD}",
            eos_token=f"w{EOS}",
            model_input_names=["input_ids", "attention_mask"],
        )

    @torch.no_grad()
    def model(self):
        """In bf16. It stops with a constant chance, so lengths spread as a real model's do."""
        torch.manual_seed(0)
        with torch.device(DEVICE):
            model = hf.AutoModelForCausalLM.from_config(self.config, dtype=torch.bfloat16).eval()
        # The first feature is large for every token, and favours the stop token.
        model.model.embed_tokens.weight[:, 0] = model.lm_head.weight[:, 0] = 32
        model.lm_head.weight[EOS, 0] = 64
        # Bisection finds how much of that feature gives the wanted mean length.
        ids, low, high = torch.randint(FIRST_WORD, LAST_WORD, (4, 64), device=DEVICE), 0.0, 0.1
        for _ in range(16):
            model.model.norm.weight[0] = gain = (low + high) / 2
            chance = model(ids).logits[:, 32:].float().softmax(-1)[..., EOS].mean()
            low, high = (gain, high) if chance * self.mean_response < 1 else (low, gain)
        return model


@dataclass(frozen=True)
class LongRows(Workload):
    """These must fit a card of `needs_gb` with no setting."""

    four_bits: bool = False
    own_tokens: tuple[int, int] = (32, 32)

    @property
    def longest_row(self):
        return self.system_tokens + self.own_tokens[1] + self.longest_response

    @property
    def usable_bytes(self):
        """The driver and CUDA's context take up to a gigabyte."""
        return (self.needs_gb - 1) * GB

    def model(self):
        """Through transformers' loader, from weights that all blocks have in common."""

        @cache
        def weight(kind, size):
            drawn = torch.empty(size, dtype=torch.bfloat16, device=DEVICE).normal_(std=0.02)
            return (drawn + ("norm" in kind)).cpu()

        with torch.device("meta"):
            parameters = hf.Qwen2ForCausalLM(self.config).named_parameters()
        weights = {name: weight(re.sub(r"\d+", "", name), p.shape) for name, p in parameters}
        options = {"config": self.config, "dtype": torch.bfloat16, "device_map": DEVICE}
        if self.four_bits:
            options["quantization_config"] = hf.BitsAndBytesConfig(load_in_4bit=True, **NF4)
        else:
            weights = {name: each.to(DEVICE, copy=True) for name, each in weights.items()}
        return hf.Qwen2ForCausalLM.from_pretrained(None, state_dict=weights, **options)


QWEN_500M, QWEN_1500M = shape(896, 4864, 24, 14, 2), shape(1536, 8960, 28, 12, 2)
QWEN_7B = shape(3584, 18944, 28, 28, 4, 152064, tied=False)
# From small to large.
WORKLOADS = {
    "lora-small": Workload(QWEN_500M, 8, 8, 100, 256, needs_gb=6, lora=True),
    "small": Workload(QWEN_500M, 16, 8, 100, 256, needs_gb=15),
    "lora-7b": Workload(QWEN_7B, 8, 8, 250, 512, needs_gb=22, lora=True),
    "reason": Workload(QWEN_1500M, 32, 8, 250, 512, needs_gb=39),
}
LONG_ROWS = {
    "lora-1.5b": LongRows(QWEN_1500M, 8, 8, 4000, 4000, needs_gb=8, lora=True),
    "qlora-7b": LongRows(QWEN_7B, 8, 8, 1952, 1952, needs_gb=15, lora=True, four_bits=True),
}
