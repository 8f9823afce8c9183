"""The document of `models`, as lines for a person."""

from narrowcast.cli.render import EVIDENCE, Document
from narrowcast.cli.terminal import table


def overview(document: Document) -> list[str]:
    titles: dict[str, str] = {}
    for model in document["models"]:
        titles |= {cell["runtime"]: _title(cell) for cell in model["runtimes"]}
    rows = [("model type", *titles.values())]
    for model in document["models"]:
        cells = {cell["runtime"]: _brief(cell) for cell in model["runtimes"]}
        rows.append((model["model_type"], *(cells.get(runtime, "-") for runtime in titles)))
    note = "'7 of 9' counts the layouts and formats that its loader took. 'narrowcast models TYPE' lists them."
    return [*table(rows, indent=""), "", note]


def _title(cell: Document) -> str:
    return " ".join(filter(None, (cell["runtime"], cell["version"])))


def _brief(cell: Document) -> str:
    tried = {*cell["loads"], *(failure["case"] for failure in cell["fails"])}
    return f"{len(cell['loads'])} of {len(tried)}" if tried else EVIDENCE.get(cell["how"], "-")


def one(document: Document) -> list[str]:
    (model,) = document["models"]
    lines = [model["model_type"]]
    for cell in model["runtimes"]:
        lines += ["", f"{_title(cell)}: {EVIDENCE.get(cell['how'], 'not verified')}"]
        lines += [f"  {cell['detail']}"] if cell["detail"] else []
        results = dict.fromkeys(cell["loads"], "loads")
        for failure in cell["fails"]:
            results[failure["case"]] = (
                f"{'loads unless' if failure['in_some_variants'] else 'fails'}: {failure['detail']}"
            )
        lines += table(sorted(results.items())) if results else []
    return [*lines, "", "No other runtime is verified for it."]
