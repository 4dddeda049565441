"""Uploads a model folder to the Hub, in one commit."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

# An earlier push may have had another form, whose files would be loaded in place of the new ones.
_SUPERSEDED = [
    "model*.safetensors*",
    "pytorch_model*.bin*",
    "adapter_model.*",
    "adapter_config.json",
    "config.json",
    "chat_template.jinja",
]


def push(
    write: Callable[[Path, str], None],
    repo_id: str,
    *,
    token: str | bool | None,
    private: bool | None,
    **commit: Any,
) -> str:
    """`write` fills a folder, given the repository's full name. Gives the commit's address."""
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
        if branch := commit.get("revision"):
            api.create_branch(repo_id, branch=branch, exist_ok=True)
        info = api.upload_folder(
            repo_id=repo_id, folder_path=folder, delete_patterns=_SUPERSEDED, **commit
        )
    except Exception as failure:
        raise OSError(
            f"Could not push to {repo_id}: {failure}\nThe files are kept in {folder}. Check the "
            f"token and the name, then push again or run: hf upload {repo_id} {folder}"
        ) from failure
    shutil.rmtree(folder)
    return str(info.commit_url)
