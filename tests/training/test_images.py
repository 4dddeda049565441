"""Prompts with images, against each family's own processor and forward."""

import copy
import json
from base64 import b64decode, b64encode
from io import BytesIO
from pathlib import Path

import datasets
import numpy as np
import pytest
import runs
import tiny
import torch
import transformers as hf
import vision
from PIL import Image
from vision import picture

import ppotune
from ppotune import GRPOConfig, GRPOTrainer, InputError
from ppotune.cli.main import main
from ppotune.data.images import images_in, thumbnail
from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import RowReader
from ppotune.run import images
from ppotune.run.listeners import Trackers

pytestmark = pytest.mark.usefixtures("in_tmp_path", "without_charts")
ONE_UPDATE = {"iterations": 1, "batch_size": 10, "samples_per_prompt": 2, "eval_size": 0, "seed": 1}
ONE_UPDATE |= {"advantage_estimator": "rloo", "use_score_scaling": False, "max_new_tokens": 4}
ONE_UPDATE |= {"optimizer": "sgd", "learning_rate": 0.1, "progress": False, "kl_in_loss": True}


def asks(*parts):
    typed = [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]
    return [{"role": "user", "content": typed}]


ROWS = [
    # The same tokens, and other images.
    {"prompt": "What?", "image": picture(0)},
    {"prompt": "What?", "image": picture(1)},
    {"prompt": "Who?", "image": picture(0)},
    {
        "prompt": asks("Is", {"type": "image"}, "like", {"type": "image"}, "?"),
        "images": [picture(2, (16, 32)), picture(1)],
    },
    {"prompt": asks("No image.")},
]


def first_id(output_ids):
    return [ids[0] / 100 for ids in output_ids]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in vision.FAMILIES}
    return {name: (str(folder), *vision.saved(name, folder)) for name, folder in folders.items()}


@pytest.fixture
def rollouts(monkeypatch):
    seen = []
    monkeypatch.setattr(Trackers, "on_rollouts", lambda _, rollouts: seen.extend(rollouts))
    return seen


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train_vision": True, "token_budget": 150},
        {"num_layers_unfrozen": 2, "disabled_fast_paths": ["decode_loop"]},
        {"fast_paths": False},
    ],
    ids=lambda settings: next(iter(settings), "usual"),
)
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_sampling_and_the_update_are_those_of_the_models_own_forward(
    family, settings, models, rollouts
):
    folder, model, processor = models[family]
    tuned = ppotune.train(folder, ROWS, first_id, output_dir="out", **ONE_UPDATE | settings)

    model, loss = copy.deepcopy(model), 0
    for place, each in enumerate(rollouts):
        logprobs = vision.logprobs(model, processor, each)
        torch.testing.assert_close(each.trajectory.logprobs, logprobs.detach(), atol=2e-4, rtol=0)
        loss = loss - (each.reward - rollouts[place ^ 1].reward) * logprobs.sum()
    (loss / sum(each.trained_tokens for each in rollouts)).backward()
    pairs = list(zip(tuned.model.pretrained_model.parameters(), model.parameters(), strict=True))
    trained = [(new, old) for new, old in pairs if new.requires_grad and old.grad is not None]
    update = torch.cat([(new - old).detach().flatten() for new, old in trained])
    expected = torch.cat([-0.1 * old.grad.flatten() for _, old in trained])
    assert tiny.relative_error(update, expected) < 1e-3
    tower = model.get_encoder("image")
    has_moved = any(not new.equal(old) for new, old in pairs if old in {*tower.parameters()})
    assert has_moved == ("train_vision" in settings)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_a_frozen_tower_encodes_each_image_once(family, models):
    _, model, processor = models[family]
    model, calls = copy.deepcopy(model), []
    model.get_encoder("image").register_forward_hook(lambda *_: calls.append(1))
    settings = ONE_UPDATE | {"ppo_epochs": 2, "tokenizer": processor}

    def reward(output_ids):
        calls.append("scored")
        return first_id(output_ids)

    ppotune.train(model, ROWS, reward, output_dir="out", **settings)
    # The dry run has encoded the first prompt's.
    assert calls in ([1] * 3 + ["scored"], [1] * 4 + ["scored"])


def test_a_reference_does_not_read_the_features_of_a_tuned_tower(models, rollouts):
    folder, _, processor = models["idefics3"]
    adapter = tiny.lora(target_modules=r".*vision_model.*fc2", init_lora_weights=False)
    args = GRPOConfig("out", max_completion_length=3, num_generations=2, max_steps=2, beta=0.1)
    args.learning_rate, args.use_bias_correction_kl = 0.1, False
    args.logging_steps = 1
    # The first row has no image, and the trainer must still find that some do.
    rows = [{"prompt": asks("What?"), "image": picture(n) if n else None} for n in range(8)]
    trainer = GRPOTrainer(folder, lambda completions: [0, 1] * 4, args, rows, peft_config=adapter)
    assert isinstance(trainer.processing_class, hf.ProcessorMixin)
    model = copy.deepcopy(trainer.model)
    trainer.train()
    gaps = [vision.logprobs(model, processor, x) - x.trajectory.logprobs for x in rollouts[8:]]
    expected = (torch.cat(gaps).expm1() - torch.cat(gaps)).mean().item()
    assert 0 < trainer.state.log_history[1]["kl"] == pytest.approx(expected, rel=0.02)


def test_the_processors_template_is_the_one_that_renders(models, rollouts):
    _, model, processor = copy.deepcopy(models["idefics3"])
    processor.tokenizer.chat_template = "{{ messages[0].content }}"
    ppotune.train(model, ROWS, first_id, tokenizer=processor, output_dir="out", **ONE_UPDATE)
    assert any(hasattr(token, "image") for each in rollouts for token in each.prompt_ids)


def test_a_thin_image_has_a_thumbnail():
    assert Image.open(BytesIO(b64decode(thumbnail(picture(0, (900, 2)))))).size == (128, 1)


def test_a_sampled_image_token_is_ordinary_text(models, rollouts):
    _, model, processor = models["qwen3_vl"]
    biased = {"generation_kwargs": {"sequence_bias": [[[model.config.image_token_id], 9.0]]}}
    ppotune.train(models["qwen3_vl"][0], ROWS, first_id, output_dir="out", **ONE_UPDATE | biased)
    assert any(processor.image_token_id in each.response_ids[:-1] for each in rollouts)
    assert runs.log("out")[0]["objective/sampler_gap"] < 1e-4


def test_from_a_file_through_every_command(models, capsys):
    folder, _, _ = models["qwen3_vl"]
    Path("data/pictures").mkdir(parents=True)
    for n in range(6):
        picture(n, (48, 48)).save(f"data/pictures/{n}.png")
    rows = [{"question": "<image>What?", "image": f"pictures/{n}.png"} for n in range(6)]
    Path("data/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("rewards.py").write_text(
        "def named(output_ids, image):\n"
        "    assert all(name.endswith('.png') for name in image)\n"
        "    return [ids[0] for ids in output_ids]\n"
    )
    flags = ["--model", folder, "--prompts", "data/rows.jsonl", "--reward", "rewards.py:named"]
    flags += ["--processor-kwargs", '{"max_pixels": 256}', "--lora", "--eval-size=2"]
    flags += ["--batch-size=4", "--max-new-tokens=3", "--learning-rate=0.01"]
    main(["check", *flags])
    assert f"start|>{'<|image_pad|>' * 4}<|vision_end|>What?" in capsys.readouterr().out.replace(
        "\n", ""
    )
    main(["train", *flags, "--iterations=2", "--output-dir=whole"])
    main(["train", *flags, "--iterations=1", "--output-dir=stopped"])
    main(["train", "--resume", "--iterations=2", "--output-dir=stopped"])
    assert runs.saved_weights("stopped").equal(runs.saved_weights("whole"))
    assert 'src="data:image/jpeg;base64,' in Path("whole/report.html").read_text()

    with pytest.raises(SystemExit):
        main(["rate", "--model", folder, "--prompts=data/rows.jsonl", "--output-dir=x", "--port=0"])
    assert "the page shows only text" in capsys.readouterr().err
    assert ppotune.evaluate("whole", baseline=folder)["prompts"] == 2
    main(["merge", "whole", "--output-dir=merged"])
    for saved in ("whole", "merged"):
        assert hf.Qwen2VLImageProcessorPil.from_pretrained(saved).size["longest_edge"] == 256
    scores = (
        ppotune.evaluate(each, "data/rows.jsonl", first_id, max_new_tokens=1)
        for each in ("whole", "merged")
    )
    assert next(scores)["reward"] == next(scores)["reward"]


def test_a_grpo_script_gives_trls_weights(models):
    beside_trl = pytest.importorskip("beside_trl")
    chat = [{"role": "user", "content": "What?"}]
    rows = [{"prompt": chat, "image": picture(n)} for n in range(4)]
    folder, _, processor = models["idefics3"]
    # TRL cannot read a response that holds this token.
    options = {"generation_kwargs": {"suppress_tokens": [processor.image_token_id]}}
    beside_trl.assert_same(folder, Path(), rows=rows, max_steps=2, beta=0.1, **options)


def test_a_grpo_script_evaluates_with_its_processor(models):
    folder, _, processor = models["gemma3"]
    rows = datasets.Dataset.from_list([{"prompt": asks("What?"), "image": picture(0)}])

    def wide(completions, image, **_):
        return [each.width for each in image]

    args = GRPOConfig("out", max_completion_length=2, num_generations=2)
    trainer = GRPOTrainer(folder, wide, args, eval_dataset=rows, processing_class=processor)
    assert trainer.evaluate()["eval_reward"] == 24


def test_a_grpo_script_trains_with_the_processor_that_it_holds(models, rollouts):
    rows, lengths = [{"prompt": asks("What?"), "image": picture(0, (48, 48))}] * 4, []
    args = GRPOConfig("out", max_completion_length=2, num_generations=2, max_steps=1)
    trainer = GRPOTrainer(models["qwen3_vl"][0], lambda completions: [0, 1] * 4, args, rows)
    for pixels in (16**2, 48**2):
        size = {"shortest_edge": pixels, "longest_edge": pixels}
        images = trainer.processing_class.image_processor
        images.size = type(images.size)(**size)
        trainer.train()
        lengths.append(len(rollouts[-1].prompt_ids))
    assert lengths[0] < lengths[1]


def test_an_episode_and_a_cut_chat_keep_their_images(models, rollouts):
    class Game:
        def reset(self):
            return None

        def step(self, response):
            return "Again.", len(response), False

    folder, _, _ = models["qwen3_5"]
    earlier = [
        *asks({"type": "image", "image": picture(3)}, "a" * 50),
        {"role": "assistant", "content": "b"},
    ]
    rows = [{"prompt": [*earlier, *asks("c" * 200, {"type": "image", "image": picture(4)})]}]
    settings = ONE_UPDATE | {"batch_size": 2, "env": Game, "max_turns": 2, "max_prompt_tokens": 90}
    with pytest.warns(UserWarning, match="were cut"):
        ppotune.train(folder, rows, output_dir="out", **settings)
    assert len({token.image for token in rollouts[0].prompt_ids if hasattr(token, "image")}) == 1
    assert runs.log("out")[0]["episode/turns"] == 2
    assert runs.log("out")[0]["objective/sampler_gap"] < 1e-4


def as_bytes(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def read(row):
    return PromptSet.load([{"prompt": "Fine."}, row], "prompts", RowReader())[1].content


def test_each_form_gives_the_same_chat():
    image, url = picture(0), b64encode(as_bytes(picture(0))).decode()
    image.save("a.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    image.rotate(90, expand=True).save("photo.png", exif=turned)
    cells = [image, "a.png", Path("photo.png"), as_bytes(image), {"bytes": None, "path": "a.png"}]
    rows = [{"prompt": "What?", "image": cell} for cell in cells]
    rows += [{"prompt": "<image>What?", "Images": [image]}]
    rows += [{"prompt": "What?", "images": np.array(["a.png"], dtype=object)}]
    rows += [{"messages": asks({"type": "image", "text": None}, "What?"), "image": image}]
    parts = [{"type": "image", "path": "a.png"}, {"image": image}]
    parts += [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{url}"}}]
    for row in [*rows, *({"prompt": asks(part, "What?")} for part in parts)]:
        (turn,) = chat = read(row)
        assert [part["type"] for part in turn["content"]] == ["image", "text"]
        assert (images_in(chat)[0].tobytes(), turn["content"][1]["text"]) == (
            image.tobytes(),
            "What?",
        )


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("absent.png", "absent.png cannot be read"),
        (b"no image", "cannot be read"),
        (as_bytes(picture(0), "JPEG")[:-200], "cannot be read"),
        (as_bytes(Image.new("1", (9000, 9000))), "over 64,000,000 pixels"),
        ("http://127.0.0.1:9/a.png", "is a URL, and none is fetched"),
        (7, "7 is no image"),
        (torch.ones(2, 2).numpy(), "is no image"),
        ([picture(0)] * 2, "places for 1 images"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_image_is_refused_with_its_row(cell, message):
    with pytest.raises(InputError, match=rf"prompts\[1\]: .*{message}"):
        read({"prompt": "<image>What?", "images": cell})


def test_what_cannot_be_shown_is_refused_before_training(models, model_folder):
    def train(model, rows=ROWS, **settings):
        ppotune.train(model, rows, first_id, output_dir="out", **ONE_UPDATE | settings)

    folder = models["qwen3_vl"][0]
    large = [*ROWS[:3], {"prompt": "What?", "image": picture(0, (96, 96))}]
    with pytest.raises(InputError, match=r"prompts\[3\]: .*its images take 1\d\d"):
        train(folder, large, max_prompt_tokens=60, processor_kwargs={"max_pixels": 10_000})
    with pytest.raises(InputError, match=r"prompts\[1\]: .*refuses an image of 900 by 2"):
        train(folder, [ROWS[0], {"prompt": "What?", "image": picture(0, (900, 2))}])
    broken = {
        "prompt": ["What?"] * 2,
        "image": [{"bytes": x} for x in (as_bytes(picture(0)), b"no")],
    }
    with pytest.raises(InputError, match=r"prompts\[1\]: the row cannot be read"):
        train(folder, datasets.Dataset.from_dict(broken).cast_column("image", datasets.Image()))
    with pytest.raises(InputError, match="processor_kwargs has max_pixel, which"):
        train(folder, processor_kwargs={"max_pixel": 1})
    with pytest.raises(InputError, match="train_vision has no effect"):
        train(folder, ["What?"], train_vision=True)
    with pytest.raises(InputError, match="LlamaForCausalLM cannot read any"):
        train(model_folder)
    assert not Path("out").exists()


def test_a_baselines_processor_is_not_loaded_at_the_models_revision(models, monkeypatch):
    folder, revisions, load = models["idefics3"][0], [], images.load_processor

    def at_any_revision(given, model, options, hub):
        revisions.append(hub.pop("revision", None))
        return load(given, model, options, hub)

    monkeypatch.setattr(images, "load_processor", at_any_revision)
    # So that a folder can stand in for a model on the Hub.
    for module in ("setup", "policy"):
        monkeypatch.setattr(f"ppotune.run.{module}.check_loading", lambda *_: None)
    ppotune.evaluate(folder, ROWS[:1], first_id, baseline=folder, revision="v2", max_new_tokens=1)
    assert revisions == ["v2", None]


def test_a_group_has_its_thumbnail_made_once(models, monkeypatch):
    made = []
    monkeypatch.setattr("ppotune.run.records.thumbnail", lambda x: made.append(x) or thumbnail(x))
    options = {"samples_per_prompt": 3, "max_new_tokens": 1, "return_responses": True}
    result = ppotune.evaluate(models["idefics3"][0], ROWS[:2], first_id, **options)
    expected = [[thumbnail(picture(n // 3))] for n in range(6)]
    assert ([each["thumbnails"] for each in result["responses"]], len(made)) == (expected, 2)
