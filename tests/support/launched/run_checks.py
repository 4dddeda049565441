"""Whole runs of `train` and of trlX scripts."""

import shutil
import signal
import time
from unittest.mock import patch

import agents
import pytest
import runs
import tiny
import vision
import vllm_server

import ppotune
from launched.trainers import RANK
from ppotune import GRPOConfig, GRPOTrainer
from ppotune.compat import trlx
from ppotune.distributed import comm
from ppotune.errors import InputError
from ppotune.training.engine import Engine


def selection(folder):
    """Equal groups are replaced and cut-off responses left out, whichever rank drew them."""

    def reward(prompts, output_ids):
        pairs = zip(prompts, output_ids, strict=True)
        return [sum(ids) * (int(prompt.split()[0][1:]) % 2) for prompt, ids in pairs]

    options = {"advantage_estimator": "grpo", "samples_per_prompt": 4, "batch_size": 8}
    options |= {"dynamic_sampling": True, "dynamic_sampling_rounds": 20, "mask_unfinished": True}
    options |= {"max_new_tokens": 3, "generation_kwargs": {"eos_token_id": list(range(20))}}
    options |= {"mini_batch_size": 8, "iterations": 2, "eval_size": 0}
    with patch.object(Engine, "step", autospec=True, side_effect=Engine.step) as step:
        metrics = runs.train(folder.parents[1] / "model", folder, reward, **options).metrics
    engine, cut_off = step.call_args.args[0], 0
    for record, call in zip(metrics, step.call_args_list, strict=True):
        rows = [row for own in engine.comm.all_gather("a check", call.args[1]) for row in own]
        assert [row.prompt[0] % 2 for row in rows] == [1] * 16
        assert all(any(row.trained) == (row.finish_reason == "stop") for row in rows)
        lengths = [len(row.response) for row in rows if any(row.trained)]
        assert record["tokens/responses_len_mean"] == pytest.approx(sum(lengths) / len(lengths))
        assert (record["objective/equal_groups"], record["ppo/updates"]) == (0, 1)
        cut_off += len(rows) - len(lengths)
    assert cut_off
    assert sum(record["replaced_groups"] for record in metrics)


def whole_run(folder):
    model, sizes = folder.parents[1] / "model", []
    options = {"checkpoint_every": 2, "eval_size": 1, "eval_every": 2, "lora": True}

    def high_words(outputs):
        sizes.append(len(outputs))
        return runs.high_words(outputs)

    def failing(outputs):
        if RANK and len(sizes) >= 3:
            raise KeyError("only here")
        return high_words(outputs)

    result = runs.train(model, folder / "whole", high_words, **options)
    assert max(sizes) == 4
    assert len(result.metrics) == 4
    sizes.clear()
    failing.__name__ = "high_words"
    with pytest.raises(InputError, match="only here"):
        runs.train(model, folder / "resumed", failing, **options)
    runs.train(model, folder / "resumed", high_words, resume=True, **options)

    def interrupted(outputs):
        if RANK and len(sizes) == 2:
            signal.raise_signal(signal.SIGTERM)
        return high_words(outputs)

    sizes.clear()
    interrupted.__name__ = "high_words"
    with pytest.raises(SystemExit):
        runs.train(model, folder / "stopped", interrupted, **options)
    runs.train(model, folder / "stopped", high_words, resume=True, **options)
    for other in ("resumed", "stopped"):
        runs.assert_same_run(folder / "whole", folder / other)
    texts = [text for text in runs.log(folder / "whole", "samples") if text["stage"] == "train"]
    assert len({text["prompt"] for text in texts[:8]}) == 8


def steered_rate(folder):
    """Gives the rate of each iteration. In two, the second rank has no row to be measured."""

    def high_words(outputs, trainer_state):
        is_idle = RANK and trainer_state.global_step in (0, 2)
        return [None] * len(outputs) if is_idle else runs.high_words(outputs)

    def rates(name, **options):
        options |= {"learning_rate": None, "checkpoint_every": 2, "mini_batch_size": 4}
        options |= {"eval_size": 0, "max_new_tokens": 3, "ppo_epochs": 2}
        metrics = runs.train(folder.parents[1] / "model", folder / name, high_words, **options)
        return [record["ppo/learning_rate"] for record in metrics.metrics]

    def leave_a_killed_run():
        shutil.copytree(folder / "whole", folder / "resumed")
        shutil.rmtree(folder / "resumed" / "checkpoint_4")

    whole, ranks = rates("whole"), comm.Comm.of_this_launch()
    ranks.on_main("a check", leave_a_killed_run)
    with patch.object(Engine, "step", autospec=True, side_effect=Engine.step) as step:
        assert rates("resumed", resume=True) == whole
    assert step.call_count == 2
    ranks.all_gather("a check", None)
    runs.assert_same_run(folder / "whole", folder / "resumed")
    return whole


def rescaled_step(folder):
    """Steering lengthens the first step to what its logged rate would have given."""
    model = folder.parents[1] / "model"
    options = {"iterations": 1, "mini_batch_size": 4, "eval_size": 0, "max_new_tokens": 3}
    options |= {"advantage_estimator": "reinforce++"}
    (line,) = runs.train(model, folder / "steered", learning_rate=None, **options).metrics
    assert line["ppo/learning_rate"] > 1e-4
    runs.train(model, folder / "fixed", learning_rate=line["ppo/learning_rate"], **options)
    steered, fixed = (runs.saved_weights(folder / name) for name in ("steered", "fixed"))
    assert (steered - fixed).abs().max() < line["ppo/learning_rate"] / 100


def extending(folder):
    """One rank's reward hangs until the run is saved. The last checkpoint has no optimizer."""
    model, saved = folder.parents[1] / "model", folder / "whole/checkpoint_1/state"
    options = {"optimizer": "sgd", "eval_size": 0, "max_new_tokens": 2, "mini_batch_size": 4}

    def high_words(outputs, trainer_state):
        while RANK and trainer_state.global_step == 1 and not saved.exists():
            time.sleep(0.01)
        return runs.high_words(outputs)

    with patch("ppotune.run.checkpoints._SECONDS_UNTIL_STUCK", 0.1):
        runs.train(model, folder / "whole", high_words, iterations=2, **options)
    with patch("ppotune.run.checkpoints._LARGEST_KEPT_OPTIMIZER_BYTES", 0):
        runs.train(model, folder / "parts", iterations=1, **options)
    runs.train(model, folder / "parts", iterations=2, resume=True, **options)
    comm.Comm.of_this_launch().all_gather("a check", None)
    runs.assert_same_run(folder / "whole", folder / "parts")


def ending_and_evaluating(folder):
    model, seen = folder.parents[1] / "model", []

    def watch(metrics):
        seen.append(metrics["iteration"])
        return 1 / (metrics["iteration"] - 1) == 1

    options = {"ref_model": model, "callbacks": [watch], "eval_size": 3, "keep_best": False}
    options |= {"eval_samples_per_prompt": 3, "max_new_tokens": 2}
    with pytest.raises(InputError, match="ZeroDivisionError"):
        runs.train(model, folder / "run", **options)
    assert len(runs.train(model, folder / "run", resume=True, **options).metrics) == 2
    assert seen == ([] if RANK else [1, 2])
    assert runs.train(model, folder / "reached", stop_at_reward=0, **options).metrics == []
    result = ppotune.evaluate(
        folder / "run", runs.PROMPTS[:3], runs.high_words, samples_per_prompt=3, max_new_tokens=2
    )
    assert comm.Comm.of_this_launch().all_gather("comparing", result) == [result] * 2


def episodes(folder):
    class Uneven:
        """The second rank's episodes are longer, and no rank can be sent another's instance."""

        def reset(self):
            self.turns = 0

        def step(self, response):
            self.turns += 1
            return "w10", len(response), self.turns > 2 * RANK

    # With one prompt to evaluate on, the first rank has no share.
    options = {"eval_prompts": ["w9"], "batch_size": 2, "max_new_tokens": 2}
    result = agents.train(folder / "run", env=Uneven, **options)
    assert [each["episode/turns"] for each in result.metrics + result.evaluations] == [2, 3, 3]


def served(folder):
    """The first rank also runs the stand-in, which breaks down for a while."""
    model, ranks = folder.parents[1] / "model", comm.Comm.of_this_launch()
    for lora in (False, True):
        with vllm_server.serving(tiny.language_model("llama"), lora=lora) as server:
            url = ranks.all_gather("the address", server.address)[0]
            options = {"sampler_url": url, "overlap": True, "lora": lora, "eval_size": 1}
            server.fault = lambda _, body: (
                len(server.loaded) > 2 and body.get("max_tokens") == 5 and 400
            )
            with pytest.raises(OSError, match="status 400") as failure:
                runs.train(model, folder / str(lora), **options)
            assert "All 3 finished iterations are saved" in failure.value.__notes__[-1]
            server.fault = None
            result = runs.train(model, folder / str(lora), resume=True, **options)
            gaps = [each["objective/sampler_gap"] for each in result.metrics]
            assert [gap < 1e-5 for gap in gaps] == [True, False, False, True]
            assert len(server.loaded) == (0 if RANK else 5)
            ranks.all_gather("the server's end", None)


def signal_in_sampling(folder):
    stopped_in("sampling", folder)


def signal_in_a_reward(folder):
    stopped_in("reward", folder)


def stopped_in(stage, folder):
    """A signal to one rank ends that stage of the second iteration, and all ranks save."""
    model, rewarded, late = tiny.language_model("llama"), [], []

    def interrupt(place):
        if RANK and place == stage and rewarded and runs.log(folder):
            signal.raise_signal(signal.SIGTERM)
            late.append(place)

    def high_words(outputs):
        interrupt("reward")
        rewarded.append(True)
        return runs.high_words(outputs)

    model.get_input_embeddings().register_forward_pre_hook(lambda *_: interrupt("sampling"))
    options = {"eval_size": 0, "generation_kwargs": {"eos_token_id": -1}}
    with pytest.raises(SystemExit):
        runs.train(model, folder, high_words, tokenizer=tiny.tokenizer(), **options)
    # Ranks in lockstep finish the forward pass that they are in.
    assert len(late) <= (stage == "sampling")
    assert (folder / "checkpoint_1/state/checkpoint.json").is_file()


def trlx_script(folder):
    sizes = []

    def reward_fn(samples, outputs, **_):
        sizes.append(len(samples))
        return runs.high_words(outputs)

    model = str(folder.parents[1] / "model")
    train = {"total_steps": 4, "batch_size": 2, "seq_length": 32, "eval_interval": 3}
    config = trlx.default_ppo_config().evolve(
        train=train | {"tracker": None, "checkpoint_dir": str(folder), "checkpoint_interval": 2},
        model={"model_path": model, "num_layers_unfrozen": 1},
        tokenizer={"tokenizer_path": model},
        method={"num_rollouts": 4, "ppo_epochs": 1, "gen_kwargs": {"max_new_tokens": 4}},
    )
    trained = trlx.train(reward_fn=True if RANK else reward_fn, prompts=runs.PROMPTS, config=config)
    assert sizes == ([] if RANK else [2, 8, 8, 2, 2])
    trained.accelerator.unwrap_model(trained.model).save_pretrained(folder / "final")
    trained.accelerator.wait_for_everyone()
    assert runs.saved_weights(folder / "final").equal(
        runs.saved_weights(folder / "checkpoint_4" / "hf_model")
    )


def grpo_beside_trl(folder):
    import beside_trl

    model = beside_trl.saved_model(folder / "model")
    comm.Comm.of_this_launch().all_gather("the model", None)
    for name in ("dapo, group", "bnpo, group", "lora"):
        beside_trl.assert_same(model, folder / name, **beside_trl.CASES[name])
    beside_trl.assert_same(model, folder / "spanning", **beside_trl.FOR_TWO_RANKS)


def grpo_script(folder):
    rows, model = [{"prompt": prompt} for prompt in runs.PROMPTS], str(folder.parents[1] / "model")
    options = {"per_device_train_batch_size": 2, "num_generations": 4, "max_completion_length": 4}
    options |= {"max_steps": 2, "save_steps": 1, "learning_rate": 0.01, "beta": 0.1}
    # On a CPU, DeepSpeed joins the processes only with this.
    options["ddp_backend"] = "gloo"

    def reward(completions, **_):
        return runs.high_words(completions)

    for name, resume in (("whole", None), ("resumed", folder / "whole" / "checkpoint-1")):
        config = GRPOConfig(str(folder / name), eval_strategy="steps", eval_steps=2, **options)
        trainer = GRPOTrainer(model, reward, config, rows, rows[:1])
        trainer.train(resume)
        trainer.save_model()
        trainer.accelerator.wait_for_everyone()
    first = runs.saved_weights(folder / "whole" / "checkpoint-1")
    assert not runs.saved_weights(folder / "whole").equal(first)
    assert runs.saved_weights(folder / "whole").equal(runs.saved_weights(folder / "resumed"))


def images(folder):
    """The rows' lengths differ, so rows move between the ranks with their images."""
    vision.saved("qwen3_vl", folder / "model")
    comm.Comm.of_this_launch().all_gather("the model", None)
    rows = [{"prompt": "What?" * n**3, "image": vision.picture(n)} for n in range(1, 5)]
    settings = {"advantage_estimator": "rloo", "samples_per_prompt": 2, "mini_batch_size": 4}
    settings |= {"iterations": 2, "eval_size": 0, "train_vision": True}

    def reward(output_ids):
        return [ids[0] for ids in output_ids]

    result = runs.train(str(folder / "model"), folder / "out", reward, rows, **settings)
    assert all(line["objective/sampler_gap"] < 1e-4 for line in result.metrics)
    assert (
        len(
            {
                *comm.Comm.of_this_launch().all_gather(
                    "weights", tiny.weights(result.model).sum().item()
                )
            }
        )
        == 1
    )
