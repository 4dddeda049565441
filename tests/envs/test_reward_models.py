import datasets
import pytest
import runs
import tiny
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from ppotune import RewardModel
from ppotune.errors import InputError

TEXTS = ["w1 w2 w3", "w9", "w4 w5"]
pytestmark = pytest.mark.filterwarnings("ignore:KL is negative")


def alone(model, text):
    ids = tiny.tokenizer()(text + " <eos>", return_tensors="pt").input_ids
    return model(ids.to(model.device)).logits[0].detach()


@pytest.mark.parametrize("pad_token_id", [None, 0, 63])
@pytest.mark.parametrize("label", ["POSITIVE", "positive", 1])
def test_a_labels_probability_whatever_the_batch(label, pad_token_id):
    model = tiny.classifier(pad_token_id=pad_token_id)
    expected = [alone(model, text).softmax(0)[1].item() for text in TEXTS]
    judge = RewardModel(model, label, tokenizer=tiny.tokenizer(), batch_size=2)
    assert judge(TEXTS) == pytest.approx(expected, abs=1e-5)
    odds = RewardModel(model, label, form="log_odds", tokenizer=tiny.tokenizer())(TEXTS)
    assert odds == pytest.approx(torch.tensor(expected).logit().tolist(), abs=1e-4)


@pytest.mark.parametrize(("side", "kept"), [("left", "w2 w3"), ("right", "w1 w2 w3")])
def test_one_output_is_the_score_and_long_texts_are_cut(side, kept):
    model, words = tiny.classifier(["score"]), tiny.tokenizer()
    ids = words(kept + " <eos>", return_tensors="pt").input_ids[:, :3]
    judge = RewardModel(model, tokenizer=words, max_length=3, truncation_side=side)
    assert judge(["w1 w2 w3"]) == pytest.approx([model(ids).logits.item()])
    assert words.truncation_side == "right"


@pytest.mark.parametrize("label", [None, "GOOD"])
def test_the_labels_are_listed_when_none_fits(label, classifier_folder):
    with pytest.raises(InputError, match="NEGATIVE, POSITIVE"):
        RewardModel(classifier_folder, label)


def test_a_model_that_is_no_classifier_is_refused(model_folder, tmp_path):
    with pytest.raises(InputError, match="scores would be random"):
        RewardModel(model_folder)
    with pytest.raises(InputError, match="Cannot load the reward model"):
        RewardModel(tmp_path)


@pytest.mark.usefixtures("without_charts")
@pytest.mark.parametrize("form", ["text", "chat", "lora"])
def test_from_preference_pairs_to_a_tuned_model(form, model_folder, tmp_path):
    """A model from today's RewardTrainer scores replies as that trainer itself would."""
    from trl import RewardConfig, RewardTrainer

    def turn(role, text):
        return [{"role": role, "content": text}] if form == "chat" else text

    pairs = [
        {
            "prompt": turn("user", f"w{i}"),
            "chosen": turn("assistant", " w60"),
            "rejected": turn("assistant", " w7"),
        }
        for i in range(1, 17)
    ]
    options = {
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "learning_rate": 1e-2,
        "save_strategy": "no",
    }
    teacher = RewardTrainer(
        model_folder,
        RewardConfig(tmp_path / "work", **options),
        train_dataset=datasets.Dataset.from_list(pairs),
        peft_config=tiny.lora(task_type="SEQ_CLS") if form == "lora" else None,
    )
    teacher.train()
    teacher.save_model(tmp_path / "judge")

    row = teacher.train_dataset[0]
    ids = [
        row[next(key for key in row if key.startswith(side) and key.endswith("ids"))]
        for side in ("chosen", "rejected")
    ]
    expected = [teacher.model.eval()(torch.tensor([each])).logits.item() for each in ids]
    found = RewardModel(tmp_path / "judge")(
        [pairs[0]["prompt"] + pairs[0][side] for side in ("chosen", "rejected")]
    )
    assert found == pytest.approx(expected, abs=1e-4)
    assert found[0] > found[1]

    prompts = [{"prompt": pair["prompt"]} for pair in pairs]
    result = runs.train(
        model_folder, tmp_path / "run", str(tmp_path / "judge"), prompts, eval_size=4
    )
    assert result.metrics[0]["reward/model"] == result.metrics[0]["reward"]


@pytest.mark.parametrize(
    ("architecture", "pad_token_id", "longest"),
    [("roberta", 1, 12), ("xlm-roberta", 2, 11), ("mpnet", 1, 12), ("bert", 1, 14)],
)
def test_a_long_text_is_cut_to_the_positions_that_exist(architecture, pad_token_id, longest):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 64}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 14, "num_labels": 1}
    config = AutoConfig.for_model(architecture, pad_token_id=pad_token_id, **sizes)
    model, lengths = AutoModelForSequenceClassification.from_config(config), []
    model.get_input_embeddings().register_forward_hook(lambda _, __, x: lengths.append(x.shape[1]))
    RewardModel(model, tokenizer=tiny.tokenizer())(["w9 " * 30])
    assert lengths == [longest]
