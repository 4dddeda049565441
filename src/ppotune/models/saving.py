"""Writes a model folder: an ordinary transformers or PEFT one, plus the value head."""

import copy
import errno
import filecmp
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any

from peft import PeftModel, get_base_model_state_dict
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from ppotune.errors import InputError, warn
from ppotune.models import manifest
from ppotune.models.card import CARD_FILE, is_someone_elses
from ppotune.models.manifest import MANIFEST_FILE, VALUE_HEAD_FILE, files_in
from ppotune.models.model_utils import LanguageModel, block_stacks, is_sharded

_SCRATCH = ".saving-"
_PARAMETERS_IN_A_PART = 2**26

Gather = Callable[[Sequence[nn.Parameter]], AbstractContextManager[None]]
"""Gives a context in which the model has these of its parameters whole."""


def already_whole(_: Sequence[nn.Parameter]) -> AbstractContextManager[None]:
    return nullcontext()


def write_model(folder: Path, wrapper: Any, gather: Gather, **options: Any) -> None:
    model, value_head = wrapper.pretrained_model, wrapper.v_head
    if isinstance(model, PeftModel):
        # "auto" asks the Hub whether the vocabulary has grown.
        options.setdefault("save_embedding_layers", _embeddings_changed(model))
    # These two options would name other weights or other files than the parts'.
    is_plain = not isinstance(model, PeftModel) and not options.keys() & {"state_dict", "variant"}
    if is_plain and is_sharded(model) and len(parts := _parts(model)) > 1:
        _write_in_parts(folder, model, parts, gather, options)
    else:
        with gather(saved_parameters(wrapper)):
            model.save_pretrained(folder, **options)
    head_file = folder / VALUE_HEAD_FILE
    head_file.parent.mkdir(exist_ok=True)
    with gather(list(value_head.parameters())):
        save_file(
            {key: value.cpu() for key, value in value_head.plain_weights().items()}, head_file
        )
    # safetensors makes its files private. The new subfolder's mode shows what the umask allows.
    for file in folder.rglob("*.safetensors"):
        with suppress(OSError):
            file.chmod(head_file.parent.stat().st_mode & 0o666)


def _parts(model: LanguageModel) -> list[dict[str, Any]]:
    """Its state dict in parts. No block is split, since transformers may store weights joined."""
    left = model.state_dict(keep_vars=True)
    blocks = {block for stack in block_stacks(model) for block in stack}
    prefixes = [f"{name}." for name, module in model.named_modules() if module in blocks]
    parts: list[dict[str, Any]] = [{}]
    for prefix in [*prefixes, ""]:
        # ZeRO leaves an empty stub in a parameter's place.
        size = sum(getattr(each, "ds_numel", each.numel()) for each in parts[-1].values())
        if size >= _PARAMETERS_IN_A_PART:
            parts.append({})
        parts[-1] |= {name: left.pop(name) for name in list(left) if name.startswith(prefix)}
    return parts


def _write_in_parts(
    folder: Path,
    model: LanguageModel,
    parts: list[dict[str, Any]],
    gather: Gather,
    options: dict[str, Any],
) -> None:
    """Only one part is whole at a time. transformers writes each as if it were the model."""
    files: list[Path] = []
    for part in parts:
        with gather(list(dict.fromkeys(p for p in part.values() if isinstance(p, nn.Parameter)))):
            state = {name: each for name, each in model.state_dict().items() if name in part}
            model.save_pretrained(folder, state_dict=state, **options)
            del state
        for file in sorted(folder.glob("model*.safetensors")):
            files.append(file.rename(folder / f"part-{len(files)}"))
    places: dict[str, str] = {}
    size = sum(file.stat().st_size for file in files)
    for number, file in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        with safe_open(file.rename(folder / name), "pt") as opened:
            places |= dict.fromkeys(opened.keys(), name)
    index = json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index + "\n", encoding="utf-8")


def write_resized_base(folder: Path, model: LanguageModel, gather: Gather) -> None:
    """transformers never resizes an adapter's base, but it prefers one that lies beside it."""
    if isinstance(model, PeftModel) and _embeddings_changed(model):
        base: Any = copy.copy(model.get_base_model())
        # A quantised model's save_pretrained disregards its state_dict argument.
        base.state_dict = lambda: get_base_model_state_dict(model)
        with gather(list(model.parameters())):
            base.save_pretrained(folder)


def saved_parameters(wrapper: Any) -> list[nn.Parameter]:
    """Those that `write_model` may read: under PEFT, as a rule none of the base's matrices."""
    model = wrapper.pretrained_model
    if not isinstance(model, PeftModel) or _embeddings_changed(model):
        return list(wrapper.parameters())
    ends = (model.get_input_embeddings(), model.get_output_embeddings(), wrapper.v_head)
    wanted = {p for module in ends for p in module.parameters()}
    # An adapter may take the base model's biases along, even those of frozen blocks.
    marks = {*model.peft_config, "bias"}
    return [
        p
        for name, p in wrapper.named_parameters()
        if p in wanted or p.requires_grad or not marks.isdisjoint(name.split("."))
    ]


def _embeddings_changed(model: LanguageModel) -> bool:
    """Whether the base model's own embeddings would no longer fit this adapter."""
    base = model.get_base_model()
    try:
        original = type(base.config).from_pretrained(base.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return False
    return bool(original.get_text_config().vocab_size != base.config.get_text_config().vocab_size)


def saved_files(folder: Path) -> set[str]:
    """The files in a folder that our last save wrote, even if it was killed midway."""
    ours = (
        _listed_in(folder, folder / MANIFEST_FILE) if (folder / MANIFEST_FILE).is_file() else set()
    )
    for moving in folder.glob(f"{_SCRATCH}*/*/{MANIFEST_FILE}"):
        ours |= _listed_in(folder, moving).difference(files_in(moving.parent))
    card = folder / CARD_FILE
    return ours | {CARD_FILE} if card.is_file() and not is_someone_elses(card) else ours


def _listed_in(folder: Path, path: Path) -> set[str]:
    """Only the subfolders that the manifest names are searched, since the user's may be vast."""
    names = manifest.entries(path) or [VALUE_HEAD_FILE]
    searched = {name.partition("/")[0] for name in names}
    present = [
        file.relative_to(folder).as_posix()
        for entry in folder.iterdir()
        for file in (entry, *(entry.rglob("*") if entry.name in searched else ()))
        if file.is_file()
    ]
    return manifest.listed(path, present)


def remove_model(folder: Path) -> None:
    """Delete what our last save wrote. The manifest goes last, so that a kill strands nothing."""
    for name in sorted(saved_files(folder), key=lambda name: name == MANIFEST_FILE):
        (folder / name).unlink()
        remove_if_empty(folder / part for part in Path(name).parents[:-1])


def remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def replacing_model(directory: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a scratch folder, whose files replace the model in `directory` once all are written.

    If anything fails, `directory` keeps what it had. Files that we did not write are never lost.
    """
    target = Path(directory)
    if target.exists() and not target.is_dir():
        raise InputError(f"Cannot save to {target}: it is a file. Give a folder.")
    target.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=target))
    try:
        (scratch / "new").mkdir()
        yield scratch / "new"
        for name in files_in(scratch / "new"):
            sync(scratch / "new" / name)
        set_aside = _swap_in(scratch, target)
    except Exception as failure:
        # safetensors and tokenizers, which are written in Rust, have errors of their own for this.
        if not isinstance(failure, OSError) and "os error" not in str(failure):
            raise
        raise OSError(
            getattr(failure, "errno", None) or errno.EIO,
            f"Could not save the model to {target} ({failure}). The folder keeps what it had. If "
            "the disk is full, free some space.",
        ) from failure
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if set_aside:
        warn(
            f"{target} held files that ppotune did not write, in the way of the new model. They "
            f"are now in {set_aside}. Delete that folder if you do not need them."
        )


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _swap_in(scratch: Path, target: Path, arrived: Iterable[str] = ()) -> Path | None:
    """Gives the subfolder into which others' files had to move, if any had to.

    `arrived` names the new files that an earlier attempt has moved in.
    """
    new = scratch / "new"
    # While the manifest has not moved, it shows that the swap is unfinished.
    names = sorted(files_in(new), key=lambda name: name == MANIFEST_FILE)
    whole = {*names, *arrived}
    ours = saved_files(target).difference(arrived)
    base = manifest.adapter_base(new if manifest.ADAPTER_CONFIG in names else target)
    if manifest.ADAPTER_CONFIG in whole and base and Path(base).resolve() == target.resolve():
        # The adapter is of no use without the model that lies here.
        ours &= whole
    others = {*names, *manifest.loaded_instead(whole)} - ours
    others = {name for name in others if os.path.lexists(target / name)}
    theirs = {name for name in others if not _are_equal(target / name, new / name)}
    aside = next(path for n in count(1) if not (path := target / f"replaced_{n}").exists())

    moves = [(target / name, aside / name) for name in theirs]
    moves += [(target / name, scratch / "old" / name) for name in ours | (others - theirs)]
    moves += [(new / name, target / name) for name in names]
    done: list[tuple[Path, Path]] = []
    try:
        for source, destination in moves:
            _move(source, destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            destination.rename(source)
        raise
    remove_if_empty(target / part for name in ours for part in Path(name).parents[:-1])
    return aside if theirs else None


def finish_killed_save(folder: Path) -> bool:
    """Complete a save that had written all its files, and clear away one that had not.

    Only for the folder's one writer. Says whether a save was completed.
    """
    has_completed = False
    for scratch in list(folder.glob(f"{_SCRATCH}*")):
        new = scratch / "new"
        if manifest.entries(new / MANIFEST_FILE):
            arrived = manifest.listed(new / MANIFEST_FILE, saved_files(folder)) - {MANIFEST_FILE}
            _swap_in(scratch, folder, arrived - set(files_in(new)))
            has_completed = True
        else:
            # Earlier versions moved the manifest in before the tokenizer.
            for name in manifest.listed(folder / MANIFEST_FILE, files_in(new)):
                if not (folder / name).exists():
                    _move(new / name, folder / name)
                    has_completed = True
        shutil.rmtree(scratch)
    return has_completed


def _are_equal(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.rename(destination)
