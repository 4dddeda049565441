"""Makes all processes run the same forward passes, though their work differs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ppotune import interrupts
from ppotune.distributed.comm import Comm
from ppotune.models.model_utils import LanguageModel, dummy_forward, without_peft


@contextmanager
def in_lockstep(comm: Comm, models: Sequence[LanguageModel]) -> Iterator[None]:
    """Before each pass, the ranks agree on a model. Ranks that want another one run a dummy pass.

    A rank that has finished keeps running dummy passes until all ranks have finished.
    """
    is_idling = False

    def await_turn(wanted: int | None, *_: Any) -> None:
        nonlocal is_idling
        while not is_idling:
            interrupts.raise_if_allowed()
            wishes = comm.all_gather("a forward pass", wanted)
            chosen = min((wish for wish in wishes if wish is not None), default=None)
            if chosen is None or chosen == wanted:
                return
            is_idling = True
            dummy_forward(models[chosen])
            is_idling = False

    with ExitStack() as hooks:
        for number, model in enumerate(models):
            hook = partial(await_turn, number)
            hooks.enter_context(without_peft(model).register_forward_pre_hook(hook, prepend=True))
        yield
        await_turn(None)
