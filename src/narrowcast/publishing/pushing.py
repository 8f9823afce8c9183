"""Uploading a folder of a release to the Hugging Face hub, in one commit."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from narrowcast.errors import FileError, InvalidValueError, NarrowcastError, first_line
from narrowcast.version import VERSION

_STALE = (".safetensors", ".safetensors.index.json")  # which a loader might take with the new ones


def repository_for(owner: str, name: str) -> str:
    from huggingface_hub import errors, utils

    try:
        utils.validate_repo_id(repository := f"{owner}/{name}")  # type: ignore[attr-defined]
    except errors.HFValidationError:
        raise InvalidValueError(
            f"--push: '{owner}/{name}' cannot be a repository's name. Give only the user or the organization, "
            "and name the model with --base-model OWNER/NAME if its folder's name is the cause."
        ) from None
    return repository


def create(repository: str, private: bool) -> bool:
    """False if it was there already."""
    from huggingface_hub import HfApi, errors

    with _hub_errors(repository):
        try:
            HfApi().create_repo(repository, private=private or None)
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 409:
                raise
            return False
    return True


def files_in(repository: str) -> list[str]:
    from huggingface_hub import HfApi

    with _hub_errors(repository):
        return HfApi().list_repo_files(repository)


def upload(repository: str, folder: Path, names: Sequence[str], present: Sequence[str]) -> str:
    """Only the files that are named leave this machine. Returns the repository's address."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi()
    stale = [name for name in present if name.endswith(_STALE) and name not in names]
    with _hub_errors(repository):
        additions = [CommitOperationAdd(name, folder / name) for name in names]
        operations: list[Any] = [*map(CommitOperationDelete, stale), *additions]
        api.create_commit(repository, operations, commit_message=f"Upload with narrowcast {VERSION}")
    return f"{api.endpoint}/{repository}"


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except (NarrowcastError, MemoryError):
        raise
    except Exception as error:  # the HTTP client, and so its errors, differ between versions of the hub library
        cause, remedy = " ".join(str(error).split()).rstrip(".") or first_line(error), "Check the network"
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            cause, remedy = "the hub refuses", "Run 'hf auth login' with a token that may write there"
        raise FileError(
            f"Cannot push to {repository} ({cause}). {remedy}, then run the same command again: the outputs are kept."
        ) from error
