"""Uploads a model folder to the Hub, in one commit."""

import filecmp
import glob
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from ppotune.errors import InputError, warn
from ppotune.models import manifest
from ppotune.models.manifest import CARD_FILE, MANIFEST_FILE, VALUE_HEAD_FILE, WEIGHT_FILE


class PushError(OSError):
    """A push failed. The files that were to be uploaded are kept in `folder`."""

    def __init__(self, repo_id: str, reason: str, folder: Path) -> None:
        super().__init__(
            f"Could not push to {repo_id}: {reason}\nThe files are kept in {folder}. To push them "
            f"later, run: hf upload {repo_id} {folder}"
        )
        self.repo_id, self.reason, self.folder = repo_id, reason, folder

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.repo_id, self.reason, self.folder), vars(self)


def push(
    write: Callable[[Path, str], None],
    repo_id: str,
    *,
    token: str | bool | None,
    private: bool | None,
    **commit: Any,
) -> str:
    """Upload what `write(folder, full_repo_id)` writes, and return the commit's URL."""
    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"), token=token, library_name="ppotune")
    folder = Path(tempfile.mkdtemp(prefix="ppotune-upload-"))
    try:
        try:
            repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        finally:
            write(folder, repo_id)
        if private:
            # create_repo leaves an existing repository as it is, which may be public.
            api.update_repo_settings(repo_id, private=True)
        # A pull request's ref is no branch: it can be pushed to, but not created.
        is_pull_request = str(branch := commit.get("revision")).startswith("refs/pr/")
        if branch and not is_pull_request:
            api.create_branch(repo_id, branch=branch, exist_ok=True)
        stale, kept = _compare(api, repo_id, branch, folder, is_pull_request or commit["create_pr"])
        manifest.write_manifest(folder, without=kept)
        info = api.upload_folder(
            repo_id=repo_id,
            folder_path=folder,
            delete_patterns=list(map(glob.escape, stale)) or None,
            ignore_patterns=list(map(glob.escape, kept)),
            **commit,
        )
    except Exception as failure:
        if not (folder / CARD_FILE).is_file() or manifest.is_user_card(folder / CARD_FILE):
            # The card is written last, so without it the model is incomplete and not worth keeping.
            shutil.rmtree(folder)
            raise OSError(f"Could not write the model into {folder}: {failure}") from failure
        remedy = "" if isinstance(failure, InputError) else "\nCheck the token and the name."
        raise PushError(repo_id, f"{failure}{remedy}", folder) from failure
    shutil.rmtree(folder)
    if surprising := sorted(kept - {CARD_FILE}):
        warn(
            f"{repo_id} keeps its own {', '.join(surprising)}, which ppotune did not write. To "
            "have the model load as it was trained, delete those there and push again."
        )
    return str(info.commit_url)


def _compare(
    api: HfApi, repo_id: str, branch: str | None, folder: Path, is_proposal: bool
) -> tuple[set[str], set[str]]:
    """Return the repository's stale ppotune files, and others' conflicting files that must stay."""
    present = set(api.list_repo_files(repo_id, revision=branch))
    names = set(manifest.files_in(folder))
    with tempfile.TemporaryDirectory() as cache:

        def fetch(name: str) -> Path:
            return Path(api.hf_hub_download(repo_id, name, revision=branch, cache_dir=cache))

        ours = manifest.listed(fetch(MANIFEST_FILE), present) if MANIFEST_FILE in present else set()
        if CARD_FILE in present and not manifest.is_user_card(fetch(CARD_FILE)):
            names.remove(CARD_FILE)
        clashing = (names & present) - ours
        weights = {n for n in clashing if WEIGHT_FILE.fullmatch(n) or n == VALUE_HEAD_FILE}
        differing = weights | {
            n for n in clashing - weights if not filecmp.cmp(fetch(n), folder / n, shallow=False)
        }
    # Delete nothing if the repository also holds the adapter's base model.
    stale = set() if manifest.adapter_base(folder) == repo_id else ours - names
    if is_proposal:
        return stale, differing & {CARD_FILE}
    if essential := sorted(weights | (differing & {"config.json"})):
        raise InputError(
            f"it holds {', '.join(essential)}, which ppotune did not write. Push to another "
            "repository, delete those there, or pass create_pr=True to propose replacing them."
        )
    return stale, differing | ((manifest.shadowing_files(names) & present) - ours)
