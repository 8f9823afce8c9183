"""Models on the Hugging Face hub: listed first, read in place for headers, and downloaded file by file."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from narrowcast.errors import FileError, NarrowcastError
from narrowcast.io import file_kinds, hub_cache
from narrowcast.io.file import SourceFile
from narrowcast.io.hub_names import HubName
from narrowcast.io.listing import list_folder
from narrowcast.io.remote.retrying import attempts

_RETRIES = 5  # as in the hub library


@dataclass(eq=False)
class HubFile(SourceFile):
    """Read over the network until it is downloaded; from then on a local file."""

    repository: str
    commit: str
    name: str
    is_remote: bool = field(default=True, kw_only=True)

    def read(self, offset: int, count: int) -> bytes:
        """Headers and configs come this way, and are kept: a commit's files never change."""
        if not self.is_remote:
            return super().read(offset, count)
        key = self.commit, self.name, offset, count
        data = hub_cache.read_note(self.repository, *key)
        if data is None or len(data) != max(0, min(count, self.size - offset)):
            data = super().read(offset, count)
            hub_cache.write_note(self.repository, *key, data=data)
        return data

    def read_directly(self, offset: int, out: memoryview) -> None:
        if not self.is_remote:
            return super().read_directly(offset, out)
        while out.nbytes:
            # A connection that drops is taken up where it was. Only one that brings nothing counts as a failure.
            count = next(filter(None, (self._request(offset, out) for _ in attempts())), 0)
            if not count:
                raise _UnreachableError(f"{self}: The download keeps ending early. Run the same command again.")
            offset, out = offset + count, out[count:]
        return None

    def _request(self, offset: int, out: memoryview) -> int:
        """How many bytes came."""
        from huggingface_hub import hf_hub_url

        utils, count = _utilities(), 0
        url = hf_hub_url(self.repository, self.name, revision=self.commit)
        headers = utils.build_hf_headers() | {"Range": f"bytes={offset}-{offset + out.nbytes - 1}"}
        with (
            _hub_errors(self.repository),
            utils.http_stream_backoff("GET", url, headers=headers, follow_redirects=True, timeout=60) as response,
        ):
            utils.hf_raise_for_status(response)
            skip = 0 if response.status_code == 206 else offset  # some mirrors ignore the range
            with suppress(Exception):  # the HTTP client, and so its errors, differ between versions of the library
                for chunk in response.iter_bytes():
                    wanted, skip = memoryview(chunk)[skip : skip + out.nbytes - count], max(0, skip - len(chunk))
                    out[count : count + len(wanted)] = wanted
                    count += len(wanted)
                    if count == out.nbytes and response.status_code != 206:  # else the connection can be used again
                        break
        return count

    def download(self) -> None:
        from huggingface_hub import errors, hf_hub_download

        with _hub_errors(self.repository):
            for attempts_left in reversed(range(_RETRIES)):
                try:
                    local = SourceFile.local(Path(hf_hub_download(self.repository, self.name, revision=self.commit)))
                    break
                except errors.HfHubHTTPError as error:
                    if error.response.status_code < 500 or not attempts_left:
                        raise
                    # The library gives up a download at the first 5xx, but waits for a range.
                    self._request(0, memoryview(bytearray(1)))
        self.location, self.size, self.is_remote = local.location, local.size, False


@dataclass
class Repository:
    """A repository's files at one commit. Those already in the cache are local files."""

    name: HubName
    commit: str
    files: dict[str, SourceFile] = field(default_factory=dict)
    is_offline: bool = False
    is_listed: bool = True  # or else only the cache's own files are known

    @property
    def snapshot(self) -> Path:
        return hub_cache.snapshot(self.name.repository, self.commit)

    def download(self, files: Iterable[SourceFile]) -> None:
        wanted = [file for file in dict.fromkeys(files) if isinstance(file, HubFile) and file.is_remote]
        if wanted and self.is_offline:
            raise NarrowcastError(
                f"{wanted[0]} is not in the hub's cache, and the hub cannot be reached. "
                "Check the network and HF_HUB_OFFLINE."
            )
        self._require_space(sum(file.size for file in wanted))
        for file in wanted:
            file.download()

    def mark_downloaded(self) -> None:
        if not self.is_offline:
            hub_cache.point_reference(self.name.repository, self.name.revision or "main", self.commit)
            hub_cache.write_note(self.name.repository, "downloaded", *self.name[1:], data=self.commit.encode())

    def _require_space(self, size: int) -> None:
        existing = next(folder for folder in self.snapshot.absolute().parents if folder.exists())
        begun = sum(path.stat().st_size for path in self.snapshot.parents[1].glob("blobs/*.incomplete"))
        if size > (free := shutil.disk_usage(existing).free + begun):
            raise NarrowcastError(
                f"{self.name.repository} needs {size:,} bytes in the hub's cache, and the disk of {existing} has "
                f"{free:,} free. Free some space, or set HF_HUB_CACHE to a folder on another disk."
            )


def open_repository(name: HubName) -> list[Repository]:
    """The repository as the hub has it; or, where that cannot be reached, each commit of it that is cached."""
    cached = _cached(name)
    try:
        commit, sizes = _ask_for_listing(name, retries=1 if cached else _RETRIES)
    except _UnreachableError:
        if cached:
            return cached
        raise
    except _NoRevisionError:
        if (other := _with_path_after_revision(name)) is None:
            raise
        return open_repository(other)
    hub_cache.write_note(name.repository, "listing", commit, data=json.dumps(sizes).encode())
    hub_cache.note_commit(name.repository, name.revision or "main", commit)
    return [Repository(name, commit, _files(name.repository, commit, sizes))]


def _with_path_after_revision(name: HubName) -> HubName | None:
    """A branch's name may have slashes, so `@v1/folder` is tried as one first."""
    segments = (name.revision or "").split("/")
    length = 3 if segments[0] == "refs" else 1
    if name.path or len(segments) <= length:
        return None
    return HubName(name.repository, "/".join(segments[:length]), "/".join(segments[length:]).strip("/"))


def _ask_for_listing(name: HubName, retries: int) -> tuple[str, dict[str, int]]:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    utils = _utilities()
    # `model_info` would make the same request, but never waits for a busy hub.
    url = f"{constants.ENDPOINT}/api/models/{name.repository}"
    url += f"/revision/{quote(name.revision, safe='')}" if name.revision else ""
    with _hub_errors(name.repository):
        utils.validate_repo_id(name.repository)
        options = {"headers": utils.build_hf_headers(), "params": {"blobs": True}, "timeout": 30}
        response = utils.http_backoff("GET", url, max_retries=retries, retry_on_exceptions=(), **options)
        utils.hf_raise_for_status(response)
        info = response.json()
        commit, sizes = info.get("sha") or name.revision or "main", {}
        for sibling in info.get("siblings") or []:
            file, size = sibling["rfilename"], sibling.get("size")
            if file.startswith("/") or ".." in file.split("/") or "\\" in file:
                raise NarrowcastError(f"{name.repository}: The file name '{file}' leads out of it. Do not trust it.")
            if size is None:
                size = get_hf_file_metadata(hf_hub_url(name.repository, file, revision=commit)).size or 0
            sizes[file] = size
    return commit, sizes


def _files(repository: str, commit: str, sizes: dict[str, int]) -> dict[str, SourceFile]:
    snapshot, files = hub_cache.snapshot(repository, commit), dict[str, SourceFile]()
    for name, size in sizes.items():
        if (snapshot / name).is_file():
            files[name] = SourceFile.local(snapshot / name)
        else:
            files[name] = HubFile(f"{repository}/{name}", size, repository, commit, name, version=commit)
    return files


def _cached(name: HubName) -> list[Repository]:
    found = []
    # A later commit may be in the cache only in part, so the one that this very name fetched comes first.
    downloaded = (hub_cache.read_note(name.repository, "downloaded", *name[1:]) or b"").decode().split()
    for commit in dict.fromkeys([*downloaded, *hub_cache.commits_for(name.repository, name.revision)]):
        repository = Repository(name, commit, is_offline=True)
        if listing := hub_cache.read_note(name.repository, "listing", commit):
            repository.files = _files(name.repository, commit, json.loads(listing))
        elif repository.snapshot.is_dir():
            repository.files, repository.is_listed = list_folder(repository.snapshot), False
        if any(map(file_kinds.may_hold_weights, repository.files)):
            found.append(repository)
    other = _with_path_after_revision(name)
    return found or (_cached(other) if other else [])


def _utilities() -> Any:
    """Imported late, like all of the hub library, since that is slow."""
    from huggingface_hub import utils

    return utils


class _UnreachableError(FileError):
    """The hub did not answer, so the cache is worth a look."""


class _NoRevisionError(NarrowcastError):
    pass


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except NarrowcastError:
        raise
    except errors.GatedRepoError as error:
        raise NarrowcastError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then run 'hf auth login'."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise _NoRevisionError(f"{repository} has no such revision. Check what follows the '@'.") from error
    except Exception as error:  # the HTTP client, and so its errors, differ between versions of the hub library
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise NarrowcastError(
                f"{repository} is neither a path nor a model on the Hugging Face hub that you can read. "
                "Check the spelling; for a private model, run 'hf auth login'."
            ) from error
        cause = f"it keeps answering {status}" if status else " ".join(str(error).split())
        raise _UnreachableError(
            f"{repository} is no local path, and cannot be fetched from the Hugging Face hub ({cause}). "
            "Check the network, HF_HUB_OFFLINE and the free space in the hub's cache, or give a local folder."
        ) from error
