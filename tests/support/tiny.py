"""Tiny random models, a tokenizer and batches for the tests."""

import random

import torch
import transformers as hf
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers

from ppotune import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer

VOCABULARY = 64
EOS = 0

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": EOS, "eos_token_id": EOS, "pad_token_id": None}
_SIZES = {"hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 128}
_LLAMA = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
# Weights are drawn wide, so that attention and position have effects large enough to test.
_WIDE = {"initializer_range": 0.2}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_DELTA_NET = {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "head_dim": 16}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
HYBRIDS = ["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid"]
ARCHITECTURES = {
    "gpt2": _SIZES | _WIDE,
    "llama": _LLAMA | _WIDE,
    "bloom": {"hidden_size": 32, "num_attention_heads": 4} | _WIDE,
    "gemma2": _LLAMA
    | _WIDE
    | {"head_dim": 8, "sliding_window": 16, "final_logit_softcapping": 3.0},
    "opt": _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
    "gpt_neox": _SIZES | _WIDE | {"intermediate_size": 48},
    "gpt_neo": _SIZES | _WIDE | {"window_size": 6},
    "mistral": _LLAMA | _WIDE | {"sliding_window": 6},
    "qwen3": _LLAMA | _WIDE | {"head_dim": 8},
    "phi": _LLAMA | _WIDE,
    "cohere": _LLAMA | _WIDE | {"logit_scale": 0.5},
    "granite": _LLAMA | _WIDE | {"logits_scaling": 2.0},
    "mixtral": _LLAMA | _WIDE | _EXPERTS,
    "phi3": _LLAMA | _WIDE,
    "llama4_text": _LLAMA
    | _WIDE
    | {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2},
    "mamba": {"hidden_size": 32, "state_size": 4},
    "lfm2": _LLAMA | _WIDE | {"block_multiple_of": 8},
    "qwen3_5_text": _LLAMA | _WIDE | _DELTA_NET,
    "qwen3_next": _LLAMA
    | _WIDE
    | _DELTA_NET
    | {"num_experts": 3, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "granitemoehybrid": _LLAMA | _WIDE | _MAMBA | _EXPERTS | {"shared_intermediate_size": 16},
    "gpt_oss": _LLAMA
    | _WIDE
    | _EXPERTS
    | {"head_dim": 8, "sliding_window": 6, "max_position_embeddings": 2**17},
    # Nothing in the engine was written with these in mind.
    "falcon": _SIZES | _WIDE | {"alibi": True},
    "gptj": _SIZES | _WIDE | {"rotary_dim": 4},
    "mpt": {"d_model": 32, "n_heads": 4, "max_seq_len": 128} | _WIDE,
    "olmo2": _LLAMA | _WIDE,
    "gemma3_text": _LLAMA | _WIDE | {"head_dim": 8, "sliding_window": 6},
    "xglm": _SIZES | {"ffn_dim": 48, "init_std": 0.2},
    "rwkv": {"hidden_size": 32, "context_length": 128},
}
MAIN_ARCHITECTURES = ["gpt2", "llama", "bloom", "gemma2"]


def language_model(architecture="gpt2", layers=2, seed=0, **overrides):
    torch.manual_seed(seed)
    options = _COMMON | ARCHITECTURES[architecture] | {"num_hidden_layers": layers} | overrides
    if architecture == "gpt_neo":
        options["attention_types"] = [[["global", "local"], layers // 2]]
    if architecture in HYBRIDS:
        kinds = ["conv" if architecture == "lfm2" else "linear_attention", "full_attention"]
        options.setdefault("layer_types", (kinds * layers)[:layers])
    return hf.AutoModelForCausalLM.from_config(
        hf.AutoConfig.for_model(architecture, **options)
    ).eval()


def lora(**options):
    defaults = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return LoraConfig(**defaults | options)


def policy(architecture="gpt2", layers=2, seed=0, peft_config=None, **overrides):
    """Its value head is random, so that values take part in every comparison."""
    return AutoModelForCausalLMWithValueHead.from_pretrained(
        language_model(architecture, layers, seed, **overrides),
        peft_config=peft_config,
        v_head_init_strategy="normal",
        v_head_initializer_range=0.05,
    )


def tokenizer(**options):
    """Words `w1` to `w63` with those ids, an EOS token and no pad token."""
    vocabulary = {"<eos>": EOS} | {f"w{i}": i for i in range(1, VOCABULARY)}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", **options)


def trainer(
    model=None, ref_model=None, *, sgd=None, num_shared_layers=None, value_model=None, **settings
):
    """With `sgd`, the optimizer is SGD at that rate, so that updates are gradients."""
    model = policy() if model is None else model
    config = PPOConfig(**{"batch_size": 4, "ppo_epochs": 1, "learning_rate": 1e-3} | settings)
    both = torch.nn.ModuleList(filter(None, [model, value_model]))
    optimizer = None if sgd is None else torch.optim.SGD(both.parameters(), lr=sgd)
    return PPOTrainer(
        config,
        model,
        ref_model,
        tokenizer(),
        optimizer=optimizer,
        num_shared_layers=num_shared_layers,
        value_model=value_model,
    )


def batch(response_lengths=(2, 12, 4, 8), seed=0):
    """Queries of unequal lengths, some with a common prefix, responses and scores."""
    rng = random.Random(seed)

    def draw(count):
        return [rng.randrange(1, VOCABULARY) for _ in range(count)]

    prefix = draw(3)
    queries = [
        torch.tensor(prefix * (row % 2) + draw(rng.randint(1, 6)))
        for row in range(len(response_lengths))
    ]
    responses = [torch.tensor(draw(length), dtype=torch.long) for length in response_lengths]
    return queries, responses, [rng.gauss(0, 1) for _ in responses]


def weights(model):
    return torch.cat([p.detach().cpu().float().flatten() for p in model.parameters()])


def update_of(ppo, *arguments):
    """The change that one step makes to the weights."""
    before = weights(ppo.model)
    ppo.step(*arguments)
    return weights(ppo.model) - before


def relative_error(found, expected):
    assert expected.norm() > 0
    return ((found - expected).norm() / expected.norm()).item()


def jitter(model, size=0.02, seed=1):
    """Move the trainable weights, so that a policy differs from its reference."""
    generator = torch.Generator().manual_seed(seed)
    for p in model.parameters():
        if p.requires_grad:
            p.data += size * torch.randn(p.shape, generator=generator).to(p)


def seq2seq_model(architecture="t5", seed=0):
    torch.manual_seed(seed)
    t5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 3, "num_heads": 4}
    t5 |= {"decoder_start_token_id": 1, "pad_token_id": 1}
    bart = {"d_model": 32, "max_position_embeddings": 64, "init_std": 0.2, "pad_token_id": 1}
    bart |= {"decoder_start_token_id": EOS, "forced_eos_token_id": None}
    for side in ("encoder", "decoder"):
        bart |= {f"{side}_layers": 3, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
    config = hf.AutoConfig.for_model(
        architecture, **_COMMON | {"t5": t5, "bart": bart}[architecture]
    )
    return hf.AutoModelForSeq2SeqLM.from_config(config).eval()


def classifier(labels=("NEGATIVE", "POSITIVE"), architecture="gpt2", **overrides):
    torch.manual_seed(3)
    options = _COMMON | ARCHITECTURES[architecture] | {"num_hidden_layers": 1} | overrides
    config = hf.AutoConfig.for_model(architecture, id2label=dict(enumerate(labels)), **options)
    return hf.AutoModelForSequenceClassification.from_config(config).eval()


CHAT_TEMPLATE = (
    "{% for m in messages %}{{ 'w2' if m.role == 'user' else 'w3' }} {{ m.content }} <eos> "
    "{% endfor %}{% if add_generation_prompt %}w3 {% endif %}"
)


def saved(model, folder, **tokenizer_options):
    """Save a model with a tokenizer, and give the folder's name."""
    model.save_pretrained(folder)
    tokenizer(**{"chat_template": CHAT_TEMPLATE} | tokenizer_options).save_pretrained(folder)
    return str(folder)


def outputs(model):
    """Logits and values on a few tokens, to tell whether two wrappers are the same model."""
    ids = torch.tensor([[1, 2, 3]], device=model.pretrained_model.device)
    extra = {"decoder_input_ids": ids} if model.is_encoder_decoder else {}
    logits, _, values = model.eval()(ids, **extra)
    return torch.cat([logits.flatten(), values.flatten()]).detach().cpu()
