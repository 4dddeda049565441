"""A trainer's methods that save its model, write the card and push to the Hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ppotune.compat.grpo.setup import Setup
from ppotune.models.card import card_text
from ppotune.models.manifest import CARD_FILE, is_user_card
from ppotune.models.saving import without_progress_bars


class Saving:
    args: Any
    _setup: Setup

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model or its adapter, and the tokenizer. Call it on every rank."""
        with without_progress_bars():
            self._setup.policy.save_pretrained(output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self._upload("Save the model")

    def push_to_hub(
        self, commit_message: str = "End of training", blocking: bool = True, **options: Any
    ) -> str:
        """Save the model and upload it. It takes `create_model_card`'s options too."""
        own = {name: options.pop(name, None) for name in ("token", "revision", "private")}
        self.create_model_card(**options)
        self.save_model(_internal_call=True)
        return self._upload(commit_message, **own)

    def _upload(
        self, message: str, token: Any = None, revision: Any = None, private: bool | None = None
    ) -> str:
        """Upload the model alone, without the logs and the checkpoints beside it."""
        args = self.args
        return self._setup.policy.push_to_hub(
            args.hub_model_id or Path(args.output_dir).resolve().name,
            token=token or args.hub_token,
            private=args.hub_private_repo if private is None else private,
            commit_message=message,
            branch=revision or args.hub_revision,
        )

    def create_model_card(
        self, model_name: str | None = None, dataset_name: Any = None, tags: Any = None
    ) -> None:
        """Write README.md, unless it is one of your own. Later saves keep these facts."""
        policy, folder = self._setup.policy, Path(self.args.output_dir)
        notes = policy.training_notes
        notes.title = model_name or notes.title
        notes.datasets = _words(dataset_name) or notes.datasets
        notes.tags = _words(tags) or notes.tags
        if self.args.process_index == 0 and not is_user_card(folder / CARD_FILE):
            card = card_text(policy.pretrained_model, notes, folder.resolve().name, str(folder))
            (folder / CARD_FILE).write_text(card, encoding="utf-8")


def _words(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())
