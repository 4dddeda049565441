"""GRPO workloads for one GPU, on random weights in the shapes of Qwen2.5."""

from dataclasses import dataclass

import torch
import transformers as hf
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers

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
    lora: bool = False
    system_tokens: int = 64
    own_tokens: tuple[int, int] = (64, 192)

    @property
    def rows(self):
        return self.prompts * self.group_size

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
        config = hf.Qwen2Config(**self.shape, eos_token_id=EOS, pad_token_id=PAD, bos_token_id=None)
        torch.manual_seed(0)
        with torch.device(DEVICE):
            model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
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


WORKLOADS = {
    "small": Workload(shape(896, 4864, 24, 14, 2), 16, 8, 100, 256),
    "reason": Workload(shape(1536, 8960, 28, 12, 2), 32, 8, 250, 512),
    "lora-7b": Workload(shape(3584, 18944, 28, 28, 4, 152064, False), 8, 8, 250, 512, lora=True),
    # To try the benchmark itself, on a CPU too.
    "tiny": Workload(shape(64, 96, 2, 4, 2, 512), 3, 2, 6, 12, False, 2, (3, 9)),
}
