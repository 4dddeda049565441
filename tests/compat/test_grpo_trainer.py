"""What scripts do with a `GRPOTrainer`. `test_grpo_numbers.py` compares its updates with TRL's."""

import copy
import json
import math
import subprocess
import sys
from dataclasses import fields
from functools import partial
from pathlib import Path

import agents
import launching
import pytest
import runs
import tiny
import torch
import transformers
import vllm_server
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

from ppotune import GRPOConfig, GRPOTrainer, InputError, RLOOConfig, evaluate
from ppotune.cli.main import main
from ppotune.run.report import live

SCRIPTS = Path(__file__).with_name("grpo_scripts")
ROWS = [{"prompt": f"w{n} w{n + 1}", "goal": n} for n in range(4, 12)]
USUAL = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 5}
USUAL |= {"max_steps": 2, "learning_rate": 0.01, "logging_steps": 1, "disable_tqdm": True}


def high(completion_ids, **_):
    return [max(ids) / 10 for ids in completion_ids]


@pytest.fixture(autouse=True)
def short_report(monkeypatch):
    """Drawing the charts takes longer than these runs. The script's test has the real report."""
    monkeypatch.setattr(live, "render_report", lambda history, *_: str(len(history.metrics)))


@pytest.fixture
def build(model_folder, tmp_path):
    def trainer(folder="out", kind=GRPOTrainer, given=None, **options):
        arguments = {"model": model_folder, "reward_funcs": high}
        arguments["train_dataset"] = Dataset.from_list(ROWS)
        config = GRPOConfig(str(tmp_path / folder), **USUAL | options)
        return kind(**arguments | (given or {}), args=config)

    return trainer


class Recorder(TrainerCallback):
    def __init__(self):
        self.events = []
        for name in (name for name in vars(TrainerCallback) if name.startswith("on_")):
            setattr(self, name, partial(self.note, name))

    def note(self, name, args, state, control, **_):
        if name not in ("on_substep_end", "on_prediction_step"):
            self.events.append((name, state.global_step))


def untimed(trainer):
    timed = ("time", "per_second", "train_loss")
    return [
        {name: x for name, x in line.items() if not name.endswith(timed)}
        for line in trainer.state.log_history
    ]


@pytest.mark.slow
def test_a_script_with_yaml_and_sft_and_last_years_fields(model_folder, tmp_path):
    command = [sys.executable, "-m", "ppotune", "run", SCRIPTS / "sft_then_grpo.py"]
    command += ["--config", SCRIPTS / "settings.yaml", "--model_name_or_path", model_folder]
    command += ["--output_dir", tmp_path, "--logging_dir", tmp_path / "board"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "own means in place of use_vllm, gradient_checkpointing" in done.stderr
    assert "'rewards/says_the_word/mean'" in done.stdout
    assert "think_format" in done.stdout.partition("Step 1")[2]

    history = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"]
    assert [line["learning_rate"] for line in history[:3]] == [0, 0.01, 0.005]
    assert history[3]["eval_reward"] == -history[3]["eval_loss"]
    assert {"train_loss", "eval_reward"} <= json.loads(
        (tmp_path / "all_results.json").read_text()
    ).keys()
    assert isinstance(
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3"), PeftModel
    )
    assert all(
        word in (tmp_path / "README.md").read_text() for word in ("counting", "words", "GRPO")
    )
    assert 'data-status="Finished"' in (tmp_path / "report.html").read_text()
    assert list((tmp_path / "board").glob("events.*"))


@pytest.mark.parametrize("ours", [GRPOConfig, RLOOConfig])
def test_the_configs_have_all_of_trls_fields_and_defaults(ours):
    trl = pytest.importorskip("trl")
    defaults = {each.name: each.default for each in fields(ours)}
    theirs = {each.name: each.default for each in fields(getattr(trl, ours.__name__))}
    assert {name for name in theirs if defaults[name] != theirs[name]} == {"vllm_server_host"}


def test_callbacks_get_trls_events_in_trls_order(build, model_folder, tmp_path):
    trl, ours, theirs = pytest.importorskip("trl"), Recorder(), Recorder()
    options = USUAL | {"max_steps": 5, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 3}
    options |= {"eval_on_start": True, "use_cpu": True, "bf16": False}
    rows = Dataset.from_list(ROWS)
    build(given={"callbacks": [ours], "eval_dataset": rows}, **options).train()
    config = trl.GRPOConfig(str(tmp_path / "trl"), **options)
    trl.GRPOTrainer(model_folder, high, config, rows, rows, callbacks=[theirs]).train()
    assert ours.events == theirs.events


@pytest.mark.parametrize("step", [3, 4])
def test_a_resumed_run_is_the_same_run(step, build, tmp_path):
    """Step 3 is in the middle of a generation."""
    options = {"max_steps": 10, "num_iterations": 2, "beta": 0.1, "logging_steps": 3}
    whole = build("whole", save_steps=step, **options)
    whole.train()
    checkpoint = tmp_path / "whole" / f"checkpoint-{step}"
    assert json.loads((checkpoint / "trainer_state.json").read_text())["global_step"] == step
    resumed = build("resumed", save_steps=step, **options)
    assert resumed.train(resume_from_checkpoint=str(checkpoint)).global_step == 10
    assert torch.equal(tiny.weights(resumed.model), tiny.weights(whole.model))
    assert untimed(resumed) == untimed(whole)


def test_a_failure_leaves_a_checkpoint_that_resumes(build, tmp_path):
    def fails(completion_ids, trainer_state, **_):
        return high(completion_ids) if trainer_state.global_step < 2 else 1 / 0

    with pytest.raises(InputError, match="ZeroDivisionError") as caught:
        build(given={"reward_funcs": fails}, max_steps=4).train()
    assert "resume_from_checkpoint=True" in caught.value.__notes__[0]
    resumed, whole = build(max_steps=4), build("whole", max_steps=4)
    resumed.train(resume_from_checkpoint=True)
    whole.train()
    assert torch.equal(tiny.weights(resumed.model), tiny.weights(whole.model))
    assert [line["updates"] for line in runs.log(tmp_path / "out")] == [1, 2, 3, 4]


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failing_callback_in_a_used_folder_leaves_the_checkpoint_that_resumes(failure, build):
    class Fails(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                raise failure

    options = {"max_steps": 6, "num_iterations": 2}
    build(seed=1, **options).train()
    with pytest.raises(failure):
        build(given={"callbacks": [Fails()]}, **options).train()
    resumed, whole = build(**options), build("whole", **options)
    resumed.train(resume_from_checkpoint=True)
    whole.train()
    assert torch.equal(tiny.weights(resumed.model), tiny.weights(whole.model))


def test_a_resumed_run_takes_the_scripts_beta(build, tmp_path):
    build(beta=0.1, use_bias_correction_kl=False).train()
    found = []
    for beta in (0.1, 5.0):
        trainer = build(str(beta), beta=beta, use_bias_correction_kl=False, max_steps=4)
        trainer.train(resume_from_checkpoint=tmp_path / "out" / "checkpoint-2")
        found.append(tiny.weights(trainer.model))
    assert not torch.equal(*found)


def test_what_a_script_changes_after_evaluating_takes_effect_or_is_refused(build):
    rows = Dataset.from_list(ROWS)
    changed, direct = build(), build("direct", learning_rate=0.03, loss_type="grpo")
    for trainer in (changed, direct):
        transformers.set_seed(0)
        trainer.evaluate(rows)
        trainer.args = copy.copy(direct.args)
        trainer.train()
    assert changed.state.log_history[0]["learning_rate"] == pytest.approx(0.03)
    torch.testing.assert_close(tiny.weights(changed.model), tiny.weights(direct.model))
    changed.args.weight_decay = 0.5
    with pytest.raises(InputError, match="weight_decay was changed after"):
        changed.train()


def test_evaluation_takes_the_rewards_and_the_config_as_they_are_now(build):
    trainer, rows = build(), Dataset.from_list(ROWS)
    trainer.train()
    trainer.reward_funcs = [lambda completions: [7] * len(completions)]
    trainer.args.max_completion_length = 1
    found = trainer.evaluate(rows)
    assert (found["eval_reward"], found["eval_completions/max_length"]) == (7, 1)


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_a_callback_changes_the_rewards_weights(aggregation, build):
    class Schedule(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 0:
                changed.reward_weights[1] = 3.0
            else:
                changed.reward_weights = torch.tensor([0.0, 0.0])

    def odd(completion_ids, **_):
        return [ids[0] % 2 for ids in completion_ids]

    options = {"given": {"reward_funcs": [high, odd]}, "optim": "sgd"}
    options |= {"multi_objective_aggregation": aggregation, "num_generations": 4}
    changed = build(**options)
    assert changed.reward_weights.tolist() == [1, 1]
    changed.add_callback(Schedule)
    changed.train()
    direct = build("direct", reward_weights=[1.0, 3.0], max_steps=1, **options)
    direct.train()
    rewards = [line["reward"] for line in changed.state.log_history[:2]]
    assert rewards == [direct.state.log_history[0]["reward"], 0]
    assert torch.equal(tiny.weights(changed.model), tiny.weights(direct.model))
    changed.args.reward_weights = [0.5, 2.0]
    assert changed.reward_weights.tolist() == [0.5, 2]
    with pytest.raises(InputError, match=r"reward_weights has 3 entries\. Give 2"):
        changed.reward_weights = [1, 2, 3]


def test_a_callback_that_replaces_a_reward_is_refused(build):
    class Swap(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            trainer.reward_funcs[0] = lambda completions, **_: [0] * len(completions)

    trainer = build()
    trainer.add_callback(Swap)
    with pytest.raises(InputError, match="reward_funcs cannot change during training"):
        trainer.train()


def test_the_model_that_a_script_puts_in_is_the_one_that_is_saved(build, tmp_path):
    trainer = build(given={"peft_config": tiny.lora()})
    trainer.train()
    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model(tmp_path / "merged")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert torch.equal(tiny.weights(saved), tiny.weights(trainer.model))
    trainer.model.requires_grad_(True)
    trainer.train()
    assert not torch.equal(tiny.weights(saved), tiny.weights(trainer.model))


def test_a_reward_keeps_its_own_arguments_whatever_their_names(build):
    def own(completions, tokenizer, finished="mine", **_):
        assert (tokenizer, finished) == ("given", "mine")
        return [len(each) for each in completions]

    def ids(completion_ids):
        return [max(each) for each in completion_ids]

    rows = Dataset.from_list([row | {"completion_ids": "stale"} for row in ROWS])
    trainer = build(
        given={"reward_funcs": [partial(own, tokenizer="given"), ids], "train_dataset": rows}
    )
    assert trainer.reward_func_names == ["own", "ids"]
    trainer.train()
    trainer.train_dataset = rows.rename_column("completion_ids", "completions")
    with pytest.raises(InputError, match="a column is named completions"):
        trainer.train()


def test_a_callback_ends_training_within_a_generation(build):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = control.should_save = state.global_step == 3

    trainer = build(given={"callbacks": [Stop]}, max_steps=8, num_iterations=2)
    assert trainer.train().global_step == 3
    saved = AutoModelForCausalLM.from_pretrained(Path(trainer.args.output_dir, "checkpoint-3"))
    assert torch.equal(tiny.weights(saved), tiny.weights(trainer.model))


def test_early_stopping_ends_with_the_best_model(build, tmp_path):
    def falls(completion_ids, trainer_state, **_):
        return [x / 100 - abs(trainer_state.global_step - 2) for x in high(completion_ids)]

    given = {"reward_funcs": falls, "eval_dataset": Dataset.from_list(ROWS[:2])}
    given["callbacks"] = [transformers.EarlyStoppingCallback(2)]
    options = {"eval_strategy": "steps", "save_steps": 1, "save_total_limit": 2, "max_steps": 9}
    trainer = build(given=given, load_best_model_at_end=True, **options)
    assert trainer.train().global_step == 4
    kept = sorted((tmp_path / "out").glob("checkpoint-*"))
    assert [each.name for each in kept] == ["checkpoint-2", "checkpoint-4"]
    best = AutoModelForCausalLM.from_pretrained(kept[0])
    assert torch.equal(tiny.weights(best), tiny.weights(trainer.model))
    assert len(runs.log(tmp_path / "out", "evaluations")) == 4


def test_evaluation_before_and_after_training_and_on_several_sets(build):
    sets = {"a": Dataset.from_list(ROWS[:3]), "b": Dataset.from_list(ROWS[3:])}
    trainer = build(given={"eval_dataset": sets}, max_steps=8, num_generations_eval=4)
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate(sets["a"], metric_key_prefix="test")
    assert after["test_reward"] > before["eval_a_reward"] != before["eval_b_reward"]
    assert build(given={"train_dataset": None}).evaluate(sets["a"])["eval_reward"] > 0


def test_running_again_in_a_folder_keeps_the_earlier_logs(build, tmp_path):
    trainer = build(save_strategy="no")
    trainer.train()
    first, trainer.args.max_steps = tiny.weights(trainer.model), 3
    trainer.train()
    assert not torch.equal(tiny.weights(trainer.model), first)
    assert trainer.state.log_history[0]["learning_rate"] == 0.01
    folder = tmp_path / "out"
    assert (len(runs.log(folder / "earlier_run_1")), len(runs.log(folder))) == (2, 3)
    assert not list(folder.rglob("*.safetensors"))


def test_the_commands_open_a_scripts_folder(build, tmp_path, without_charts):
    trainer = build(given={"peft_config": tiny.lora()})
    trainer.args.warmup_ratio = 0.5
    trainer.train()
    trainer.save_model()
    assert trainer.state.log_history[0]["learning_rate"] == 0
    folder = trainer.args.output_dir
    assert (
        evaluate(folder, ["w4 w5"], high, return_responses=True)["responses"][0]["prompt"]
        == "w4 w5"
    )
    main(["merge", f"{folder}/checkpoint-2", "--output-dir", str(tmp_path / "merged")])
    build("other").train()
    main(["compare", folder, str(tmp_path / "other"), "--output", str(tmp_path / "both.html")])
    assert (tmp_path / "both.html").is_file()
    assert (tmp_path / "merged" / "model.safetensors").is_file()


def test_rewards_get_what_trl_gives_them(build):
    seen = {}

    def takes_all(**arguments):
        seen.update(arguments)
        arguments["log_metric"]("own", 3)
        return torch.tensor([math.nan, 1.0, 2.0, 3.0])

    async def later(prompts, completions, goal):
        return goal

    rows = Dataset.from_list([row | {"system": "w7", "tools": "w8"} for row in ROWS])
    rewards = [takes_all, partial(later), lambda completions: [1] * 4, lambda completions: [2] * 4]
    trainer = build(given={"reward_funcs": rewards, "train_dataset": rows}, shuffle_dataset=False)
    trainer.train()
    assert seen.pop("trainer_state") is trainer.state
    assert seen["prompts"] == ["w6 w7", "w6 w7", "w7 w8", "w7 w8"]
    usual = {"prompts", "completions", "completion_ids", "log_metric", "log_extra"}
    assert seen.keys() == usual | {"goal", "system", "tools"}
    names = ("takes_all", "later", "<lambda>", "<lambda>_4")
    logged = trainer.state.log_history[1]
    assert [logged[f"rewards/{name}/mean"] for name in names] + [logged["own"]] == [2, 6.5, 1, 2, 3]


def test_a_reward_model_by_name(build, classifier_folder, tmp_path):
    judge = tiny.classifier(labels=["score"])
    name = tiny.saved(judge, tmp_path / "judge")
    build(given={"reward_funcs": name}, max_steps=1).train()
    for sample in runs.log(tmp_path / "out", "samples"):
        ids = tiny.tokenizer()(sample["prompt"] + sample["reply"], return_tensors="pt").input_ids
        assert sample["rewards"]["judge"] == pytest.approx(
            judge.eval()(ids).logits.item(), abs=1e-4
        )
    with pytest.raises(InputError, match=r"several labels.*RewardModel\(name, label\)"):
        build(given={"reward_funcs": classifier_folder})


class Counter:
    def reset(self, **_):
        self.count = 0
        return "w9"

    def act(self) -> str:
        """Count once."""
        self.count += 1
        return "w10"

    def get_reward(self):
        return self.count


@pytest.mark.parametrize("given", [{"tools": [agents.add]}, {"environment_factory": Counter}])
def test_tools_share_the_length_of_the_completion(given, build):
    seen = []

    def turns(completions, completion_ids, **_):
        seen.extend(zip(completions, completion_ids, strict=True))
        return list(map(len, completions))

    chats = [{"prompt": [{"role": "user", "content": "w9"}]}] * 8
    model = tiny.language_model("llama", vocab_size=len(agents.WORDS))
    model.generation_config.eos_token_id = [agents.EOS, *range(10, 20)]
    given = given | {"model": model, "processing_class": agents.tokenizer(), "reward_funcs": turns}
    given["train_dataset"] = Dataset.from_list(chats) if "tools" in given else None
    options = {"per_device_train_batch_size": 16, "max_completion_length": 14}
    trainer, before = (
        build(given=given, max_tool_calling_iterations=1, **options),
        tiny.weights(model),
    )
    trainer.train()
    assert max(len(ids) for _, ids in seen) == 14
    assert {sum(m["role"] == "assistant" for m in messages) for messages, _ in seen} == {1, 2}
    assert trainer.state.log_history[0]["tools/call_frequency"] > 0
    assert not torch.equal(tiny.weights(model), before)


@pytest.mark.parametrize("optim", ["adamw_8bit", "paged_adamw_8bit"])
def test_qlora(optim, build, tmp_path):
    pytest.importorskip("bitsandbytes")
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = tiny.saved(
        tiny.language_model("llama", hidden_size=64, intermediate_size=64), tmp_path / "m"
    )
    given = {"model": model, "quantization_config": four_bits, "peft_config": tiny.lora()}
    loading = {"torch_dtype": "float32", "use_cache": False, "attn_implementation": "eager"}
    trainer = build(given=given, optim=optim, beta=0.1, model_init_kwargs=loading)
    trainer.train()
    assert trainer.model.is_loaded_in_4bit
    assert trainer.state.log_history[1]["kl"] > 0


def test_own_optimizer_and_a_stream_and_a_cut_prompt(build, tmp_path):
    model = tiny.language_model("llama")
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    given = {"model": model, "tokenizer": tiny.tokenizer(), "optimizers": (optimizer, scheduler)}
    given["train_dataset"] = Dataset.from_list(ROWS).to_iterable_dataset()
    trainer = build(given=given, max_prompt_length=1, shuffle_dataset=False)
    with pytest.warns(UserWarning, match="were cut on the left"):
        trainer.train()
    assert [line["learning_rate"] for line in trainer.state.log_history[:2]] == [0.5, 0.05]
    assert [each["prompt"] for each in runs.log(tmp_path / "out", "samples")[:4:2]] == ["w5", "w6"]


def test_server_mode_samples_on_the_server(build, model_folder, tmp_path):
    with vllm_server.serving(tiny.language_model("llama")) as server:
        build(use_vllm=True, vllm_mode="server", vllm_server_base_url=server.address).train()
    assert all(line["objective/importance_weight"] > 0 for line in runs.log(tmp_path / "out"))


def test_pushing_uploads_the_model_alone(build, hub):
    trainer = build(push_to_hub=True, hub_model_id="someone/tuned", hub_strategy="end")
    trainer.train()
    trainer.push_to_hub(dataset_name="words")
    pushed = AutoModelForCausalLM.from_pretrained("someone/tuned")
    assert torch.equal(tiny.weights(pushed), tiny.weights(trainer.model))
    assert "samples.jsonl" not in hub.repositories["someone/tuned"].files


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entropy_coef": 0.1}, "does not support entropy_coef"),
        ({"sync_ref_model": True}, "does not support sync_ref_model"),
        ({"loss_type": "vespo"}, "loss_type='vespo'. Choose one of"),
        ({"optim": "lomo"}, "optim='lomo'"),
        ({"vllm_sampling_params": object()}, "vllm_sampling_params. Use the fields"),
        ({"num_generations": 8}, "Batch sizes count responses"),
        ({"generation_batch_size": 6}, "generation_batch_size"),
        ({"steps_per_generation": 3, "gradient_accumulation_steps": 2}, "mix parts"),
        ({"per_device_train_batch_size": 32}, "has 8 rows, and one generation takes 16"),
        ({"eval_strategy": "steps"}, "eval_dataset is missing"),
        ({"reward_weights": [1.0, 2.0]}, "reward_weights has 2 entries"),
        ({"given": {"rollout_func": print}}, "does not support rollout_func"),
        ({"given": {"train_dataset": [{"question": "w4"}]}}, "column named prompt"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, message, build):
    with pytest.raises(InputError, match=message):
        build(**options).train()


def test_a_subclass_may_override_only_what_is_called(build, tmp_path):
    class Logging(GRPOTrainer):
        def log(self, logs, start_time=None):
            super().log(logs | {"beta": self.beta}, start_time)

    class OwnLoss(GRPOTrainer):
        def _compute_loss(self, model, inputs):
            raise AssertionError

    with pytest.raises(InputError, match="OwnLoss overrides _compute_loss"):
        build(kind=OwnLoss)
    trainer = build(kind=Logging, beta=0.5, save_only_model=True)
    trainer.train()
    assert trainer.state.log_history[0]["beta"] == 0.5
    with pytest.raises(InputError, match="save_only_model was set"):
        trainer.train(resume_from_checkpoint=True)
    with pytest.raises(InputError, match=r"trainer\.beta would have no effect"):
        trainer.beta = 0.1
    trainer.training_step = print
    with pytest.raises(InputError, match="overrides training_step"):
        trainer.train()


@pytest.mark.slow
def test_the_field_deepspeed_with_what_transformers_fills_in(model_folder, tmp_path):
    pytest.importorskip("deepspeed")
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size")
    sizes += ("stage3_param_persistence_threshold",)
    batches = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = dict.fromkeys([*batches, "gradient_clipping"], "auto")
    config |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    config["zero_optimization"] = {"stage": 3, **dict.fromkeys(sizes, "auto")}
    arguments = SCRIPTS / "deepspeed_field.py", model_folder, tmp_path, json.dumps(config)
    status, output = launching.finish(launching.start("ddp", *arguments, joins_cpus=False))
    assert status == 0, output[-6000:]
    assert len(runs.log(tmp_path, "samples")) == 16
    before, after = map(AutoModelForCausalLM.from_pretrained, (model_folder, tmp_path))
    # Two steps of Adam move a weight by at most about the sum of their rates.
    assert (tiny.weights(after) - tiny.weights(before)).abs().max() == pytest.approx(0.015, rel=0.1)
