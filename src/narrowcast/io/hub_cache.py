"""What the hub's cache holds of a repository, and our notes beside it: listings, revisions and headers.

The notes only spare or replace a request, so one that cannot be written or read is passed over.
"""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from narrowcast.io.disk import replace_file

_NOTES_VERSION = "v1"


def snapshot(repository: str, commit: str) -> Path:
    return _folder(repository) / "snapshots" / commit


def _folder(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def _note_path(repository: str, key: tuple[object, ...]) -> Path:
    from huggingface_hub import cached_assets_path

    digest = hashlib.sha256(repr(key).encode()).hexdigest()
    return cached_assets_path("narrowcast", repository, _NOTES_VERSION) / digest


def read_note(repository: str, *key: object) -> bytes | None:
    with suppress(OSError, ValueError):
        return _note_path(repository, key).read_bytes()
    return None


def write_note(repository: str, *key: object, data: bytes) -> None:
    with suppress(OSError, ValueError):
        _replace(_note_path(repository, key), data)


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, data)


def note_commit(repository: str, revision: str, commit: str) -> None:
    commits = dict.fromkeys([commit, *_noted_commits(repository, revision)])
    write_note(repository, "revision", revision, data=" ".join(commits).encode())


def _noted_commits(repository: str, revision: str) -> list[str]:
    return (read_note(repository, "revision", revision) or b"").decode().split()


def point_reference(repository: str, revision: str, commit: str) -> None:
    """Record a revision as the hub library would have, had we not asked it for the commit."""
    if revision != commit and ".." not in revision.split("/"):
        with suppress(OSError):
            _replace(_folder(repository) / "refs" / revision.lstrip("/"), commit.encode())


def commits_for(repository: str, revision: str | None) -> list[str]:
    """The commits that a revision has stood for, the latest known first."""
    commits = _noted_commits(repository, revision or "main")
    with suppress(OSError, ValueError):
        commits.insert(0, (_folder(repository) / "refs" / (revision or "main")).read_text().strip())
    snapshots = [path.name for path in _folder(repository).glob("snapshots/*")]
    if revision and re.fullmatch("[0-9a-f]{5,40}", revision):
        commits += [name for name in snapshots if name.startswith(revision)]
    if revision in (None, "main") and len(snapshots) == 1:  # there is no choice to make
        commits += snapshots
    return list(dict.fromkeys(commits))
