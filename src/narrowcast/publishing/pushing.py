"""Uploading a folder of a release to the Hugging Face hub, in one commit."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from narrowcast.errors import FileError, InvalidValueError, NarrowcastError
from narrowcast.io.card_file import CARD, unstamped
from narrowcast.publishing.record import ReleaseRecord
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


def push(
    repository: str, folder: Path, names: Sequence[str], record: ReleaseRecord, private: bool, overwrite: bool
) -> tuple[str, list[str]]:
    """Only the files that are named leave this machine. Returns the repository's address, and warnings."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api, cards, warnings = HfApi(), record.state.repositories, []
    with _hub_errors(repository):
        present = _created(api, repository, private)
        if repository not in cards and not overwrite and set(present) - {".gitattributes"}:
            raise NarrowcastError(f"{repository} already has files. Pass --overwrite to push a new commit over them.")
        if CARD in present and not overwrite and _is_edited(repository, cards[repository]):
            names = [name for name in names if name != CARD]
            warnings.append(f"The card of {repository} was edited on the hub, so it is kept. --overwrite replaces it.")
        cards.setdefault(repository, "")
        record.save()
        stale = [name for name in present if name.endswith(_STALE) and name not in names]
        operations: list[Any] = [CommitOperationDelete(name) for name in stale]
        operations += [CommitOperationAdd(name, folder / name) for name in names]
        api.create_commit(repository, operations, commit_message=f"Upload with narrowcast {VERSION}")
        if CARD in names:
            cards[repository] = hashlib.sha256((folder / CARD).read_bytes()).hexdigest()
            record.save()
    return f"{api.endpoint}/{repository}", warnings


def _created(api: Any, repository: str, private: bool) -> list[str]:
    """The files that it has, if it was there already."""
    from huggingface_hub import errors

    try:
        api.create_repo(repository, private=private or None)
    except errors.HfHubHTTPError as error:
        if error.response.status_code != 409:
            raise
        if private and not api.model_info(repository).private:
            raise NarrowcastError(
                f"{repository} is public. Make it private on the hub, or leave out --private."
            ) from None
        return list(api.list_repo_files(repository))
    return []


def _is_edited(repository: str, sent: str) -> bool:
    from huggingface_hub import hf_hub_download

    card = Path(hf_hub_download(repository, CARD)).read_bytes()
    return unstamped(card) is None and hashlib.sha256(card).hexdigest() != sent


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except (NarrowcastError, MemoryError):
        raise
    except Exception as error:  # the HTTP client, and so its errors, differ between versions of the hub library
        cause, remedy = " ".join(str(error).split()).rstrip("."), "Check the network"
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            cause, remedy = "the hub refuses", "Run 'hf auth login' with a token that may write there"
        raise FileError(
            f"Cannot push to {repository} ({cause}). {remedy}, then run the same command again: the outputs are kept."
        ) from error
