"""From what the user calls a model to a local folder."""

import contextlib
import re
from pathlib import Path
from typing import Any

from qrotary_bench.errors import InputError, one_line
from qrotary_bench.models.configs import read_config

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_LICENCES = ["*LICEN[CS]E*", "*[Ll]icen[cs]e*", "NOTICE*", "Notice*", "COPYING*", "USE_POLICY*"]
_OFFLINE = "To try the command without a download, use --model tiny."


def model_folder(
    name: str, weights: bool = True, trust_remote_code: bool = False, revision: str | None = None
) -> Path:
    """A folder as it is, or a Hub model's snapshot with only the files that we read."""
    path = Path(name).expanduser()
    if path.is_dir():
        refuse_revision(name, revision)
        return path
    if path.exists():
        raise InputError(f"{name} is a file. Give the model's folder, or its config.json.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or name.endswith(".json"):
        raise InputError(f"There is no model at {name}. Check the path. {_OFFLINE}")
    patterns = _SMALL_FILES + (["*.py"] if trust_remote_code else [])
    folder = _download(name, patterns, revision)
    if not weights:
        return folder
    read_config(folder, trust_remote_code)  # A model that is refused costs no download.
    pinned = commit_of(folder) or revision
    folder = _download(name, [*patterns, "model*.safetensors", "adapter_model.*"], pinned)
    if not any(folder.glob("model*.safetensors")):
        folder = _download(name, [*patterns, "pytorch_model*.bin"], pinned)
    with contextlib.suppress(InputError):  # For the export. Offline, the cache may lack them.
        _download(name, [*patterns, *_LICENCES], pinned)
    return folder


def refuse_revision(name: str, revision: str | None) -> None:
    if revision:
        raise InputError(f"A revision pins a Hub model, and {name} is not one. Leave it out.")


def commit_of(snapshot: Path) -> str | None:
    """The Hub's cache names each snapshot after its commit."""
    return snapshot.name if snapshot.parent.name == "snapshots" else None


def _download(name: str, patterns: list[str], revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        files: Any = {"allow_patterns": patterns, "ignore_patterns": ["*/*"]}
        return Path(snapshot_download(name, revision=revision, **files))
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"The model {name} has no revision {revision}. Give a branch, a tag or a commit."
        ) from error
    except errors.GatedRepoError as error:
        cause = "is gated. Accept its terms on huggingface.co and run `hf auth login`."
        raise InputError(f"The model {name} {cause} {_OFFLINE}") from error
    except errors.RepositoryNotFoundError as error:
        cause = "is neither a folder nor a Hub model that you can read. Check the name."
        raise InputError(f"The model {name} {cause} {_OFFLINE}") from error
    except Exception as error:  # The client raises many kinds for a network that is down.
        cause = f"is not a folder, and could not be downloaded ({one_line(error)[:120]})."
        name += f" at revision {revision}" if revision else ""
        raise InputError(
            f"The model {name} {cause} Check the name and the network. {_OFFLINE}"
        ) from error
