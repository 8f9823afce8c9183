"""Models on the Hugging Face hub: listed first, read in place for headers, and downloaded file by file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from narrowcast.containers.files import SourceFile
from narrowcast.containers.listing import list_folder
from narrowcast.errors import Fault, NarrowcastError

HUB_ID = re.compile(r"([A-Za-z0-9][\w.-]*/[\w.-]+)(?:@([\w./-]+))?", re.ASCII)


@dataclass(frozen=True)
class HubFile(SourceFile):
    repository: str
    revision: str
    name: str

    def read_into(self, offset: int, out: memoryview) -> None:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        if not out.nbytes:
            return
        url = hf_hub_url(self.repository, self.name, revision=self.revision)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + out.nbytes - 1}"}
        with (
            _hub_errors(self.repository),
            get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response,
        ):
            hf_raise_for_status(response)
            skip = 0 if response.status_code == 206 else offset  # some mirrors ignore the range
            for chunk in response.iter_bytes():
                wanted, skip = chunk[skip : skip + out.nbytes], max(0, skip - len(chunk))
                out[: len(wanted)], out = wanted, out[len(wanted) :]
                if not out.nbytes:
                    return
        raise self.fault("truncated", "The download ended early.", "Try again.")

    def download(self) -> SourceFile:
        from huggingface_hub import hf_hub_download

        with _hub_errors(self.repository):
            return SourceFile.local(Path(hf_hub_download(self.repository, self.name, revision=self.revision)))


def list_repository(repository: str, revision: str | None) -> tuple[dict[str, SourceFile], list[Fault]]:
    """A repository's files at one commit; those already in the cache are local files."""
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    try:
        with _hub_errors(repository):
            info = HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=30)
    except _UnreachableError:
        if (snapshot := _cached_snapshot(repository, revision)) is None:
            raise
        cause = "The hub cannot be reached, so its files come from the cache, which may lack some."
        fault = Fault("offline", repository, cause, "Look for the tokenizer in the output.", fatal=False)
        return list_folder(snapshot), [fault]

    files: dict[str, SourceFile] = {}
    commit = info.sha or revision or "main"
    for sibling in info.siblings or []:
        name, size = sibling.rfilename, sibling.size
        if name.startswith("/") or ".." in name.split("/") or "\\" in name:
            raise NarrowcastError(f"{repository}: The file name '{name}' leads out of the model. Do not trust it.")
        cached = try_to_load_from_cache(repository, name, revision=commit)
        if isinstance(cached, str):
            files[name] = SourceFile.local(Path(cached))
            continue
        if size is None:
            with _hub_errors(repository):
                size = get_hf_file_metadata(hf_hub_url(repository, name, revision=commit)).size or 0
        files[name] = HubFile(f"{repository}/{name}", size, repository, commit, name)
    return files, []


def _cached_snapshot(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import constants, try_to_load_from_cache

    for name in ("config.json", "model_index.json"):
        if isinstance(cached := try_to_load_from_cache(repository, name, revision=revision), str):
            return Path(cached).parent
    # We download by commit, which records no branch. With one snapshot there is no choice to make.
    snapshots = list(Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}").glob("snapshots/*"))
    return snapshots[0] if len(snapshots) == 1 and revision is None else None


class _UnreachableError(NarrowcastError):
    """The hub did not answer, so the cache is worth a look."""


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
        raise NarrowcastError(f"{repository} has no such revision. Check what follows the '@'.") from error
    except Exception as error:  # the HTTP client, and so its errors, differ between versions of the hub library
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise NarrowcastError(
                f"{repository} is neither a path nor a model on the Hugging Face hub that you can read. "
                "Check the spelling; for a private model, run 'hf auth login'."
            ) from error
        raise _UnreachableError(
            f"{repository} is no local path, and cannot be fetched from the Hugging Face hub ({error}). "
            "Check the network, HF_HUB_OFFLINE and the free space in the hub's cache, or give a local folder."
        ) from error
