"""Each command's document, as lines for a person."""

import shlex
from typing import Any

from narrowcast.cli.terminal import table
from narrowcast.errors import counted, readable_size, some_of

Document = dict[str, Any]

EVIDENCE = {"run": "loader run", "read": "source read"}


def _block(block: list[int | None]) -> str:
    rows, cols = block
    return "tensor" if rows is None else "row" if cols is None else f"{rows}x{cols}"


def _scheme(row: Document) -> str:
    if not row.get("block"):
        return str(row["format"])
    details = [f"{row['scale_type']} scale per {_block(row['block'])}"]
    details += ["zero points"] * bool(row.get("zero_points"))
    details += [f"scale rule {row['scale_rule']}"] if row.get("scale_rule") else []
    details += [f"rounding {row['rounding']}"] if row.get("rounding") else []
    return f"{row['format']} ({', '.join(details)}), activations {row['activations']}"


def written(document: Document) -> list[str]:
    lines = []
    if document["dry_run"]:
        lines += table(
            [("tensor", "shape", "action", "as", "size", "why")]
            + [
                (t["name"], t["shape"], t["action"], _planned(t), readable_size(t["bytes"]), t["reason"])
                for t in document["tensors"]
            ],
            indent="",
        )
        lines += [
            "",
            f"Would write {document['output']}: {readable_size(document['output_bytes'])} ({document['layout']})",
        ]
    else:
        lines.append(f"Wrote {document['output']} ({document['layout']}) in {document['seconds']:.1f} s")

    before, after = readable_size(document["source_weight_bytes"]), readable_size(document["output_weight_bytes"])
    rows = [("Weights", f"{before} -> {after}, {document['bits_per_weight']:.2f} bits per weight overall")]
    if document["quantized_layers"]:
        share = f"{document['quantized_share']:.0%} of the source's bytes"
        rows.append(("Quantized", f"{document['quantized_layers']} layers, {share}"))
    if calibration := document.get("calibration"):
        text = "{windows} x {length} tokens" if "windows" in calibration else "saved statistics"
        text = counted(calibration["samples"], "prompt") if "samples" in calibration else text
        text += " that the model wrote" * calibration.get("own_samples", False)
        text += ", going on from an interrupted run" * calibration.get("resumed", False)
        rows.append(("Calibrated", ("level {level}, on " + text).format_map(calibration)))
        if smoothed := calibration.get("smoothed_layers"):
            rows.append(("Smoothed", f"the inputs of {smoothed} layers, so adapters made for the source no longer fit"))
    if advice := document.get("calibration_advice"):
        rows.append(("Calibrated", f"no. {advice}"))
    if budget := document.get("target_bits"):
        rows.append(("Target bits", f"{budget['chosen']:.2f} of {budget['asked']:g}; --json shows the recipe"))
    if budget := document.get("target_size"):
        rows.append(
            (
                "Target size",
                f"{readable_size(document['output_bytes'])} of {readable_size(budget['asked'])}",
            )
        )
    if document["resumed_files"]:
        rows.append(("Resumed", f"{document['resumed_files']} files were finished or begun by an interrupted run"))
    if lora := document.get("lora"):
        rows.append(
            ("Adapters", f"{lora['weights']} weights changed; {lora['survives']:.0%} of the change survives rounding")
        )
    for component in document["components"]:
        rows += _component(component)
    if document["model_file"] and len(document["files"]) > 1:
        projector = ["--mmproj", document["projector_file"]] if document["projector_file"] else []
        rows.append(("For llama.cpp", shlex.join(["-m", document["model_file"], *projector])))
    reasons: dict[str, list[str]] = {}
    for name, reason in document["left_behind"].items():
        reasons.setdefault(reason, []).append(name)
    rows += _labelled("Not copied", [f"{some_of(names, 6)}: {reason}" for reason, names in reasons.items()])
    if document["kept"]:
        rows.append(("Kept", f"{some_of(document['kept'], 6)}: no part of the replaced checkpoint"))
    return lines + table(rows)


def _planned(tensor: Document) -> str:
    notes = [tensor["format"], *([tensor["rounding"]] if tensor.get("rounding") else [])]
    return ", ".join(notes + ["whole at once"] * tensor["whole"])


def _component(component: Document) -> list[tuple[str, str]]:
    if component["copied"]:
        return [(f"[{component['name']}]", "copied as it is")]
    rows = [(f"[{component['name']}]", component["layout"])] if component["name"] else []
    schemes = [f"{q['count']} x {_scheme(q)}: {q['bits_per_weight']:.2f} bits" for q in component["quantized"]]
    dense = sorted(component["dense"], key=lambda group: -group["bytes"])
    rows += _labelled("Format", schemes)
    rows += _labelled(
        "Dense", [f"{group['count']} x {group['reason']}, {readable_size(group['bytes'])}" for group in dense]
    )
    if schemes:
        rows += _runtimes(component)
    return rows


def _runtimes(component: Document) -> list[tuple[str, str]]:
    by_evidence: dict[str, list[str]] = {}
    needs = []
    for entry in component["verified"]:
        name = " ".join(filter(None, (entry["runtime"], entry["version"])))
        by_evidence.setdefault(EVIDENCE[entry["how"]], []).append(name)
        if entry["gpus"]:
            needs.append(f"{entry['gpus']} in {entry['runtime']}")
    lines = [f"{', '.join(names)} ({how})" for how, names in by_evidence.items()]
    rows = _labelled("Loads in", lines or ["no runtime that we know of"])
    if needs:
        rows.append(("Needs a GPU", ", ".join(needs)))
    if names := [entry["runtime"] for entry in component["not_verified"]]:
        way = "'narrowcast models' lists what has been tried"
        if "transformers" in names:
            way = "'narrowcast check --load' tries transformers"
        rows.append(("Not verified", f"{', '.join(names)}; {way}"))
    for offer in component["offers"]:
        flags = f"--layout {offer['layout']} --format {offer['format']}"
        rows.append((f"For {offer['runtime']}", f"give {flags}, and a folder as the output"))
    return rows


def _labelled(label: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if number else label, line) for number, line in enumerate(lines)]


def inspected(document: Document) -> list[str]:
    lines = [
        f"{document['source']}: {document['parameters']:,} parameters in {readable_size(document['bytes'])}, "
        f"{document['bits_per_weight']:.2f} bits per weight, headers aside"
    ]
    for component in document["components"]:
        facts = [component["model_type"], f"layout {component['layout']}", f"files: {len(component['files'])}"]
        facts += [f"{component['kv_cache_scales']} KV-cache scales"] * bool(component["kv_cache_scales"])
        title = f"[{component['name']}] " if component["name"] else ""
        rows = [
            (
                row["count"],
                f"{row['parameters']:,}",
                readable_size(row["bytes"]),
                f"{row['bits_per_weight']:.2f}",
                _scheme(row),
            )
            for row in sorted(component["formats"], key=lambda row: -row["parameters"])
        ]
        lines += ["", title + ", ".join(str(fact) for fact in facts if fact)]
        lines += table([("tensors", "parameters", "size", "bits", "format"), *rows])
    return lines


def formats(document: Document) -> list[str]:
    rows = [("format", "scale", "layout", "activations", "loads in", "verified")]
    for format in document["formats"]:
        head = (format["name"], f"per {_block(format['block'])}")
        for cell in format["layouts"]:
            rows.append(
                (*head, cell["name"], ", ".join(cell["activations"]), ", ".join(cell["runtimes"]), cell["verified"])
            )
            head = ("", "")
        if not format["layouts"]:
            rows.append((*head, "(in memory only)", "", "", ""))
    return table(rows, indent="")
