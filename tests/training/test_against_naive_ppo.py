"""Every fast path gives the gradients of the naive PPO."""

from statistics import mean

import pytest
import tiny
import torch
from naive_ppo import NaivePPO

from ppotune.engine_config import FastPath
from ppotune.forward import cpu, head

RATE = 0.05
MODES = {
    "all weights": {},
    "shared layers": {"num_shared_layers": 1},
    "lora": {"lora": True},
}
NO_KL = {"use_reference": False, "init_kl_coef": 0}
SPARSE = NO_KL | {"advantage_estimator": "grpo", "with_equal_group": True}
DECODING = [FastPath.PACKING, FastPath.DECODE_LOOP]
NEEDS = {
    FastPath.FLASH_ATTENTION: [FastPath.PACKING],
    FastPath.DECODE_LOOP: [FastPath.PACKING],
    FastPath.DECODE_KERNEL: DECODING,
    FastPath.CUDA_GRAPHS: [*DECODING, FastPath.DECODE_KERNEL],
    FastPath.KEPT_PREFIX: DECODING,
    FastPath.CPU_MATMUL: [*DECODING, FastPath.CHUNKED_HEAD],
    FastPath.IN_PLACE_GRADIENTS: [FastPath.CHUNKED_HEAD],
    FastPath.SAMPLE_REUSE: [*DECODING, FastPath.FROZEN_TRUNK],
}
NEED_PACKING = {"packing", *(path for path, needs in NEEDS.items() if "decode_loop" in needs)}
NEED_PACKING = NEED_PACKING - {"cpu_products"} | {"decode_loop"}
# These need half precision, LoRA, one update a batch or no critic, and have tests of their own.
NOT_HERE = {"flash_attention", "half_weights", "single_pass", "zero_advantage"}
NOT_HERE |= {"gathered_weights", "fused_adapters"}
if torch.cuda.is_available():
    NOT_HERE |= {"cpu_products", "in_place_gradients", "recomputed_activations", "sample_reuse"}
else:
    NOT_HERE |= {"decode_kernel", "cuda_graphs"}
    NOT_HERE |= set() if cpu.is_available(tiny.language_model()) else {"cpu_products"}
pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("at_a_tiny_scale"),
]


CRITICS = {
    None: lambda: None,
    "wrapper": lambda: tiny.policy("llama", seed=5),
    "cannot pack": lambda: tiny.policy("bloom", seed=5),
    "short window": lambda: tiny.policy("mistral", seed=5),
    "classifier": lambda: tiny.classifier(["reward"], "llama"),
}


def compare(
    architecture,
    *,
    lora=False,
    steps=2,
    masked=False,
    temperature=0.8,
    critic=None,
    off_policy=False,
    with_equal_group=False,
    **settings,
):
    """Sample, cut one response and replace another, then step beside the naive PPO."""
    model = tiny.policy(architecture, peft_config=tiny.lora() if lora else None)
    settings = {"batch_size": 6, "ppo_epochs": 2, "value_model": CRITICS[critic]()} | settings
    ppo = tiny.trainer(model, sgd=RATE, **settings)
    trained = torch.nn.ModuleList(filter(None, [model, ppo.value_model]))
    tiny.jitter(trained)
    naive = NaivePPO(ppo.config, model, ppo.ref_model, RATE, critic=ppo.value_model)
    start = tiny.weights(trained)
    for seed in range(steps):
        queries, foreign, scores = tiny.batch((5,) * 6, seed)
        queries[5] = queries[3]
        if ppo.config.compares_in_groups:
            queries[2], queries[4] = queries[1], queries[1]
            queries[0] = queries[3]
        if with_equal_group:
            scores[0] = scores[3] = scores[5]
        # The earlier call leaves a prefix behind, which the later one takes up.
        queries = [torch.cat([torch.tensor([9, 8]), query]) for query in queries]
        ppo.generate(queries[1], do_sample=True, temperature=temperature, max_new_tokens=1)
        responses = ppo.generate(
            queries,
            return_prompt=False,
            do_sample=True,
            temperature=temperature,
            max_new_tokens=12,
            eos_token_id=list(range(7)),
        )
        responses[0], responses[1] = responses[0][:2], foreign[1]
        masks = [[t % 3 != 1 for t in range(len(r))] for r in responses] if masked else None
        sampled = [(-5 * torch.rand(len(r))).tolist() for r in responses] if off_policy else None
        kl = naive.step(queries, responses, scores, masks, temperature, sampled)
        stats = ppo.step(queries, responses, scores, masks, sampling_logprobs=sampled)
        if ppo.config.use_reference is not False:
            assert stats["objective/kl"] == pytest.approx(kl, rel=2e-3, abs=2e-4)
        norms = naive.norms[-int(stats["ppo/updates"]) :]
        assert stats["ppo/grad_norm"] == pytest.approx(mean(norms), rel=2e-3)
        assert ppo.kl_ctl.value == pytest.approx(naive.beta)
    ours, theirs = tiny.weights(trained) - start, tiny.weights(naive.trained) - start
    assert tiny.relative_error(ours, theirs) < 5e-4
    return ppo


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("architecture", tiny.MAIN_ARCHITECTURES)
def test_all_paths_together(architecture, mode):
    ppo = compare(architecture, **MODES[mode])
    off = {"fused_optimizer"} | ({"frozen_trunk"} if mode != "shared layers" else set())
    off |= NOT_HERE | (NEED_PACKING if architecture == "bloom" else set())
    off -= {"fused_adapters"} if mode == "lora" else set()
    assert set(FastPath) - set(ppo.fast_paths) == off


@pytest.mark.parametrize("path", [p for p in FastPath if p not in {"fused_optimizer", *NOT_HERE}])
@pytest.mark.parametrize("architecture", tiny.MAIN_ARCHITECTURES)
def test_each_path_alone(architecture, path):
    disabled = list(set(FastPath) - {path, *NEEDS.get(path, [])})
    shared = None if path == FastPath.IN_PLACE_GRADIENTS else 1
    ppo = compare(architecture, steps=1, num_shared_layers=shared, disabled_fast_paths=disabled)
    is_barred = architecture == "bloom" and path in NEED_PACKING
    assert (path in ppo.fast_paths) != is_barred


@pytest.mark.parametrize("architecture", tiny.MAIN_ARCHITECTURES)
def test_the_plain_path(architecture):
    assert compare(architecture, fast_paths=False).fast_paths == []


@pytest.mark.parametrize(
    "settings",
    [
        {"kl_penalty": "abs"},
        {"kl_penalty": "mse"},
        {"kl_penalty": "full"},
        {"kl_penalty": "full", "num_shared_layers": 1, "token_budget": 20},
        {"kl_penalty": "full", "lora": True},
        {"adap_kl_ctrl": False},
        {"target": 0.01, "horizon": 10},
        {"use_score_scaling": True},
        {"use_score_scaling": True, "use_score_norm": True, "score_clip": 0.5},
        {"whiten_rewards": True},
        {"gamma": 0.9, "lam": 0.7},
        {"cliprange": 0.02, "cliprange_value": 0.01, "vf_coef": 1.0},
        {"max_grad_norm": 0.3},
        {"masked": True},
        {"masked": True, "whiten_rewards": True, "gamma": 0.9},
        {"token_budget": 1},
        {"token_budget": 24, "num_shared_layers": 1},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "num_shared_layers": 1},
        {"gradient_checkpointing": True, "lora": True},
        {"mini_batch_size": 2, "gradient_accumulation_steps": 3},
        {"mini_batch_size": 2},
        {"mini_batch_size": 3, "num_shared_layers": 1, "masked": True, "max_grad_norm": 0.3},
        {"mini_batch_size": 2, "advantage_estimator": "grpo", "loss_averaging": "sequence"},
        {"policy_loss": "gspo", "cliprange": 0.01, "masked": True, "token_budget": 30},
        {"policy_loss": "gspo", "advantage_estimator": "grpo", "loss_averaging": "sequence"},
        {"policy_loss": "cispo", "cliprange_high": 0.01, "off_policy": True},
        {"loss_averaging": "constant", "masked": True},
        {
            "loss_averaging": "constant",
            "loss_length": 12,
            "mini_batch_size": 2,
            "policy_loss": "cispo",
        },
        NO_KL,
        NO_KL | {"kl_penalty": "full", "lora": True},
        SPARSE | {"token_budget": 30, "num_shared_layers": 1},
        SPARSE | {"ppo_epochs": 1, "loss_averaging": "constant", "loss_length": 12},
        SPARSE | {"entropy_coef": 0.3},
        {"advantage_estimator": "grpo", "with_equal_group": True},
        {"kl_penalty": "k3"},
        *({"kl_penalty": kind, "kl_in_loss": True} for kind in ("kl", "abs", "k3")),
        {"entropy_coef": 0.3},
        {"entropy_coef": 0.3, "fast_paths": False},
        {"cliprange": 0.01, "cliprange_high": 0.05},
        {"loss_averaging": "sequence", "masked": True, "token_budget": 20},
        {"advantage_estimator": "grpo"},
        {"advantage_estimator": "grpo", "scale_by_group_std": False, "masked": True},
        {"advantage_estimator": "grpo", "kl_in_loss": False, "loss_averaging": "sequence"},
        {"advantage_estimator": "grpo", "kl_penalty": "full"},
        {"advantage_estimator": "rloo", "lora": True},
        {"advantage_estimator": "reinforce++", "gamma": 0.9, "masked": True},
        {"off_policy": True, "masked": True},
        {"off_policy": True, "max_importance_weight": 0.5, "advantage_estimator": "rloo"},
        *({"critic": critic} for critic in CRITICS if critic),
        {"critic": "classifier", "critic_warmup_steps": 1, "gradient_checkpointing": True},
        {"critic_warmup_steps": 1},
        {"num_value_layers": 1},
        {"num_value_layers": 1, "num_shared_layers": 1},
        {"num_value_layers": 2, "num_shared_layers": 1},
        {"num_value_layers": 1, "lora": True, "critic_warmup_steps": 1},
    ],
    ids=str,
)
def test_settings(settings):
    compare("gpt2", **settings)


@pytest.mark.parametrize(
    "settings",
    [
        SPARSE,
        {"token_budget": 1, "mini_batch_size": 3},
        {"disabled_fast_paths": ["packing"], "masked": True},
        {"num_shared_layers": 1, "gradient_checkpointing": True},
        {"lora": True},
    ],
    ids=str,
)
def test_the_balancing_loss_however_rows_are_packed_or_split(settings):
    compare("mixtral", steps=1, router_aux_loss_coef=1.0, **settings)


@pytest.mark.parametrize("architecture", [*tiny.MAIN_ARCHITECTURES, "phi", "cohere"])
def test_a_head_in_many_chunks(architecture, monkeypatch):
    monkeypatch.setattr(head, "logits_per_chunk", lambda _: 11 * tiny.VOCABULARY)
    compare(architecture, steps=1, kl_penalty="full", entropy_coef=0.2)


@pytest.mark.parametrize(
    "settings",
    [
        {"advantage_estimator": "grpo", "kl_penalty": "k3", "masked": True, "token_budget": 30},
        {"advantage_estimator": "grpo", "lora": True, "policy_loss": "gspo"},
        {"advantage_estimator": "rloo", "init_kl_coef": 0, "num_shared_layers": 1},
    ],
    ids=str,
)
def test_one_update_a_batch_needs_no_pass_of_the_old_policy(settings, monkeypatch):
    monkeypatch.delattr("ppotune.training.models.Models.with_old_policy")
    assert "single_pass" in compare("llama", ppo_epochs=1, **settings).fast_paths


def test_fused_adam_gives_the_plain_update():
    fused, plain = (
        tiny.trainer(tiny.policy("llama"), disabled_fast_paths=off)
        for off in ([], ["fused_optimizer"])
    )
    assert set(fused.fast_paths) - set(plain.fast_paths) == {"fused_optimizer"}
    updates = [tiny.update_of(ppo, *tiny.batch()) for ppo in (fused, plain)]
    assert tiny.relative_error(*updates) < 1e-4
