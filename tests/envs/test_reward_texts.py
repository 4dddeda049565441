"""The texts that reward and metric functions are given."""

import pytest
import runs
import tiny
import torch

from ppotune.errors import PPOWarning

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("without_charts"),
]
ROWS = [{"prompt": "w9"}]


@pytest.fixture(scope="module")
def counting_down(tmp_path_factory):
    """After w9 it says `w8 w7 w6 <eos>`, and its tokenizer takes w7 for a special token."""
    model = tiny.language_model("llama", layers=1, tie_word_embeddings=False)
    with torch.no_grad():
        for layer in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj):
            layer.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(64, 32))
        model.lm_head.weight.zero_()
        model.lm_head.weight[[8, 7, 6, tiny.EOS], [9, 8, 7, 6]] = 20
    return tiny.saved(model, tmp_path_factory.mktemp("counting"), extra_special_tokens=["w7"])


def train(model, folder, reward, rows=ROWS, **settings):
    return runs.train(model, folder, reward, rows, eval_prompts=rows, iterations=1, **settings)


def test_an_exact_match_scores_the_same_in_training_and_evaluation(counting_down, tmp_path):
    result = train(counting_down, tmp_path, lambda outputs: [o == " w8 w6" for o in outputs])
    assert [record["reward"] for record in result.metrics + result.evaluations] == [1, 1, 1]


@pytest.mark.parametrize(
    ("settings", "response", "is_finished"),
    [
        ({"stop_sequences": ["w6"]}, " w8 ", True),
        ({"max_new_tokens": 2}, " w8", False),
        ({"keep_special_tokens": True}, " w8 w7 w6 <eos>", True),
        ({"keep_special_tokens": True, "stop_sequences": ["w6"]}, " w8 w7 ", True),
        ({"keep_special_tokens": True, "stop_sequences": ["w7"]}, " w8 ", True),
    ],
)
def test_every_call_gets_the_same_text(settings, response, is_finished, counting_down, tmp_path):
    seen = set()

    def reward(samples, outputs, finished):
        seen.update(zip(samples, outputs, finished, strict=True))
        return finished

    def metrics(samples, outputs, finished):
        return {"finished": reward(samples, outputs, finished)}

    train(counting_down, tmp_path, reward, metric_fn=metrics, **settings)
    assert seen == {("w9" + response, response, is_finished)}


def test_a_column_named_finished_keeps_its_values(counting_down, tmp_path):
    rows = [{"prompt": "w9", "finished": 7}]
    assert train(counting_down, tmp_path, lambda finished: finished, rows).metrics[0]["reward"] == 7


def test_a_reward_model_reads_plain_text(counting_down, classifier_folder, tmp_path):
    def score(name, **settings):
        options = {"reward_label": "POSITIVE"} | settings
        return train(counting_down, tmp_path / name, classifier_folder, **options).metrics[0]

    with pytest.warns(PPOWarning, match="keep_special_tokens has no effect"):
        assert score("kept", keep_special_tokens=True)["reward"] == score("plain")["reward"]
