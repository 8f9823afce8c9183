"""The ways to name a model on the Hugging Face hub, or a part of one."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from narrowcast.errors import InvalidValueError

_ID = re.compile(r"([A-Za-z0-9][\w.-]*/[\w.-]+)(/[^@]*)?(?:@([\w./+-]+))?", re.ASCII)
_ADDRESS = re.compile(r"(https?|hf)://|(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_GGUF_TYPE = re.compile(r":([\w.-]+)(?=@|$)")


class HubName(NamedTuple):
    repository: str
    revision: str | None = None
    path: str = ""  # a folder or a file in it


def split_gguf_type(label: str) -> tuple[str, str | None]:
    """`org/name:Q4_K_M`, as llama.cpp and Ollama write it."""
    match = _GGUF_TYPE.search(label)
    return (label[: match.start()] + label[match.end() :], match[1]) if match else (label, None)


def parse(label: str) -> HubName | None:
    """`org/name[/path][@revision]`, or the address of a model's page, folder or file."""
    if _ADDRESS.match(label):
        return _parse_address(label)
    match = _ID.fullmatch(label)
    if match is None or match[1].endswith((".safetensors", ".gguf")):
        return None
    return HubName(match[1], match[3], (match[2] or "").strip("/"))


def _parse_address(label: str) -> HubName:
    from huggingface_hub.utils import parse_hf_uri  # type: ignore[attr-defined]

    remedy = "Give the address of a model's page, folder or file, or download it and give its path."
    try:
        uri = parse_hf_uri(label.replace("www.", "", 1) if "://www." in f"://{label}" else label)
    except ValueError as error:
        raise InvalidValueError(f"{label} is no address on the Hugging Face hub ({error}). {remedy}") from None
    if uri.type != "model":
        raise InvalidValueError(f"{label} is a {uri.type}, not a model. {remedy}")
    shown = parse_qs(urlsplit(label).query).get("show_file_info", [""])[0]  # the page's viewer of headers
    return HubName(uri.id.removesuffix(".git"), uri.revision, shown or uri.path_in_repo)
