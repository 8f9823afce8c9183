"""Which of a source's files belong to which model."""

from collections.abc import Mapping

from narrowcast.errors import Fault
from narrowcast.io import listing
from narrowcast.io.file import SourceFile
from narrowcast.io.listing import PIPELINE_INDEX
from narrowcast.models.names import DENOISERS

_WEIGHT_ENDINGS = (".safetensors", listing.INDEX, ".gguf", "model.bin", "model.bin.index.json")


def by_component(label: str, files: Mapping[str, SourceFile]) -> tuple[dict[str, dict[str, SourceFile]], list[Fault]]:
    """A pipeline's files by the folder of their model; the rest, and any other source's, under ''.

    The faults name the models that the pipeline lists and that have no weights.
    """
    if PIPELINE_INDEX not in files:
        return {"": dict(files)}, []
    listed = files[PIPELINE_INDEX].read_json()
    with_weights = {name.split("/")[0] for name in files if name.count("/") == 1 and name.endswith(_WEIGHT_ENDINGS)}
    folders: dict[str, dict[str, SourceFile]] = {"": {}}
    for name, file in files.items():
        folder, _, rest = name.partition("/")
        if rest and folder in listed and folder in with_weights:
            folders.setdefault(folder, {})[rest] = file
        else:
            folders[""][name] = file

    faults = []
    for folder, entry in listed.items():
        is_used = isinstance(entry, list) and any(entry)  # an unused component is [null, null]
        has_config = f"{folder}/config.json" in files and not folder.startswith(("tokenizer", "processor"))
        is_absent = is_used and len(entry) == 2 and not any(name.startswith(f"{folder}/") for name in files)
        if is_absent or (is_used and folder not in folders and (folder in DENOISERS or has_config)):
            cause = f"{PIPELINE_INDEX} lists this component, but its {'files' if is_absent else 'weights'} are missing."
            remedy = "Download them, or take it out of that list."
            faults.append(Fault("missing-component", f"{label}/{folder}", cause, remedy, fatal=folder in DENOISERS))
        elif folder in folders and "config.json" not in folders[folder] and _is_safetensors(folders[folder]):
            cause, remedy = "It is missing, so no library can build this component.", "Download it."
            faults.append(Fault("missing-component", f"{label}/{folder}/config.json", cause, remedy, fatal=False))
    return folders, faults


def _is_safetensors(files: Mapping[str, SourceFile]) -> bool:
    return any(name.endswith(".safetensors") for name in files)
