import pytest
import tiny
import torch

from ppotune import PPOWarning
from ppotune.forward import compiler

GREEDY = {"return_prompt": False, "do_sample": False, "max_new_tokens": 2, "eos_token_id": -1}


def update(**settings):
    ppo, batch = (
        tiny.trainer(tiny.policy("llama"), sgd=1, entropy_coef=0.1, **settings),
        tiny.batch(),
    )
    return tiny.update_of(ppo, *batch), torch.stack(ppo.generate(batch[0], **GREEDY))


@pytest.mark.slow
def test_compiled_passes_give_the_plain_update(monkeypatch, caplog):
    monkeypatch.setattr(compiler, "_BACKEND", "aot_eager")
    (ours, drawn), (plain, expected) = update(torch_compile=True), update(fast_paths=False)
    assert "is compiling" in caplog.text
    assert tiny.relative_error(ours, plain) < 1e-4
    assert drawn.equal(expected)


def test_a_failure_to_compile_costs_only_speed(monkeypatch):
    def backend(*_):
        raise RuntimeError("There is no C compiler.")

    monkeypatch.setattr(compiler, "_BACKEND", backend)
    with pytest.warns(PPOWarning, match="(?s)torch.compile failed.*no C compiler") as caught:
        ours, _ = update(torch_compile=True)
    assert len(caught) == 1
    assert tiny.relative_error(ours, update(fast_paths=False)[0]) < 1e-4


def test_only_a_long_run_of_a_large_model_repays_compiling():
    assert compiler.repays_compiling(78, 512, 28, 15 * 10**8)
    assert not compiler.repays_compiling(10, 512, 28, 15 * 10**8)
    assert not compiler.repays_compiling(5000, 512, 2, 10**5)
