"""Finding the quantized layers among a checkpoint's tensors, from headers and a layout's table."""

import functools

from narrowcast.containers.entry import Entry
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import Fault, FaultError
from narrowcast.formats.bits import Shape, without_ones
from narrowcast.formats.format import Format, Scheme
from narrowcast.formats.registry import format_of
from narrowcast.layouts.config import StoredConfig
from narrowcast.layouts.consolidated import rows_to_read, take_other_scales
from narrowcast.layouts.fields import Field, scale_type_of
from narrowcast.layouts.layout import Contents, Layout
from narrowcast.layouts.packed import PackedWeight
from narrowcast.layouts.plain_casts import CAST_TYPES, is_plain_cast, lost_scales, widened
from narrowcast.layouts.row import LayoutRow
from narrowcast.layouts.strays import QUANTIZATION_TENSOR, REPAIR, stray_fault, unclaimed
from narrowcast.weights.weight import DenseWeight, common_step

# Configs say only "FP8"; the tensor says which.
_OTHER_FP8 = {"F8_E5M2": "e5m2", "F8_E4M3FNUZ": "e4m3fnuz"}


def read_contents(files: ModelFiles, layout: Layout | None, stored_config: StoredConfig | None) -> Contents:
    if layout and (own := layout.read(files)):
        return own
    return read_by_rows(files, layout, stored_config)


def read_by_rows(files: ModelFiles, layout: Layout | None, stored_config: StoredConfig | None) -> Contents:
    contents, rest = Contents(), dict(files.tensors)
    if layout and stored_config:
        for weight in layout.in_pieces(files, stored_config):
            contents.weights[weight.name] = weight
            for entry in weight.entries:
                rest.pop(entry.name, None)
        _take_layers(contents, rest, layout, stored_config)
        take_other_scales(contents, rest)
        layout.amend(files, contents, rest)
        if stored_config.assumed and any("zero_points" in weight.parts for weight in contents.weights.values()):
            cause = f"It has no config, so narrowcast assumes that {stored_config.assumed}."
            remedy = "If they are not, every weight is off by one step: put its config.json beside it."
            contents.faults.append(Fault("assumed-config", files.label, cause, remedy, fatal=False))
        for name in stored_config.consumed:
            rest.pop(name, None)
        stored_kv = tuple(layout.kv_scales.values())
        for name in [name for name in rest if name.endswith(stored_kv)]:
            ours, theirs = next(pair for pair in layout.kv_scales.items() if name.endswith(pair[1]))
            contents.kv_scales[name.removesuffix(theirs) + ours] = rest.pop(name)
    is_cast = layout is None and is_plain_cast(rest) and not any(map(QUANTIZATION_TENSOR.search, rest))
    is_readable = not any(fault.fatal for fault in files.faults)
    if is_cast and is_readable and (lost := lost_scales(rest.values())):
        contents.faults.append(lost)
    for name, entry in rest.items():
        if entry.dtype in CAST_TYPES and (is_cast or (stored_config and _is_unscaled(name, stored_config))):
            contents.weights[name] = widened(entry)
        elif fault := stray_fault(entry, layout):
            contents.faults.append(fault)
        elif name in contents.weights:
            contents.faults.append(Fault("duplicate-tensor", name, "It is stored both dense and quantized.", REPAIR))
        else:
            contents.weights[name] = DenseWeight.of(entry)
    if not any(fault.fatal for fault in contents.faults):
        contents.faults += unclaimed(contents.weights)
    return contents


def _take_layers(contents: Contents, rest: dict[str, Entry], layout: Layout, stored_config: StoredConfig) -> None:
    # For each type of codes: the rows that have it, with the endings of their codes and of their scales.
    by_dtype: dict[str, list[tuple[LayoutRow, str, str]]] = {}
    for row in rows_to_read(layout.rows, rest):
        if stored_config.tags and row.tag not in stored_config.tags:
            continue
        codes = row.fields[0]
        scales = next((field for field in row.fields if field.part == "scales"), codes)
        others = _OTHER_FP8 if row.element == "e4m3" and "F8_E4M3" in codes.dtypes else ()
        for dtype in (*codes.dtypes, *others):
            by_dtype.setdefault(dtype, []).append((row, codes.suffix, scales.suffix))

    seen: dict[object, PackedWeight] = {}
    for entry in list(rest.values()):
        if entry.name not in rest:
            continue
        rows = [
            row
            for row, codes_end, scales_end in by_dtype.get(entry.dtype, ())
            if entry.name.endswith(codes_end) and entry.name.removesuffix(codes_end) + scales_end in rest
        ]
        if not rows:
            continue
        try:
            weight = _reading_like_others(entry, rows, rest, stored_config, seen)
        except FaultError as error:
            contents.faults.append(error.fault)
            for row in rows:
                for field in row.fields:
                    rest.pop(_layer(entry, row) + field.suffix, None)
            continue
        contents.weights[weight.name] = weight
        for _, taken in weight.stored:
            del rest[taken.name]
        inner_bias = entry.name.removesuffix("weight") + "bias"
        if entry.name.endswith(".weight") and entry.name != weight.name and inner_bias in rest:
            contents.weights[f"{weight.layer}.bias"] = DenseWeight.of(rest.pop(inner_bias), f"{weight.layer}.bias")
        for suffix in layout.extras:
            if weight.layer + suffix in rest:
                contents.extras.append(rest.pop(weight.layer + suffix))


def _layer(entry: Entry, row: LayoutRow) -> str:
    return entry.name.removesuffix(row.fields[0].suffix)


def _reading_like_others(
    entry: Entry,
    rows: list[LayoutRow],
    tensors: dict[str, Entry],
    stored_config: StoredConfig,
    seen: dict[object, PackedWeight],
) -> PackedWeight:
    """Thousands of experts differ only in name, so each kind of layer is worked out once."""
    kind: list[object] = [*rows]
    for codes_end, endings in _endings(*rows).items():
        layer = entry.name.removesuffix(codes_end)
        kind += stored_config.schemes(layer)
        kind += [(part := tensors.get(layer + ending)) and (part.dtype, part.shape) for ending in endings]
    if (first := seen.get(key := tuple(kind))) is None:
        seen[key] = _best_reading(entry, rows, tensors, stored_config)
        return seen[key]
    codes, first_entry = first.stored[0]
    layer, first_layer = entry.name.removesuffix(codes.suffix), first_entry.name.removesuffix(codes.suffix)
    stored = tuple([(field, tensors[layer + field.suffix]) for field, _ in first.stored])
    assert first.scheme is not None
    format, cols = first.scheme.format, first.matrix_shape[1]
    for field, part in stored:
        if field.true_width(part, format, cols) != cols:  # only the data shows this
            return _best_reading(entry, rows, tensors, stored_config)
    name = entry.name if first.name == first_entry.name else layer + first.name.removeprefix(first_layer)
    return first.as_layer(name, stored)


@functools.cache
def _endings(*rows: LayoutRow) -> dict[str, set[str]]:
    """For each ending of codes, those of all the tensors that may belong with them."""
    endings: dict[str, set[str]] = {}
    for row in rows:
        endings.setdefault(row.fields[0].suffix, set()).update(field.suffix for field in row.fields)
    return endings


def _best_reading(
    entry: Entry, rows: list[LayoutRow], tensors: dict[str, Entry], stored_config: StoredConfig
) -> PackedWeight:
    readings, faults = [], []
    for row in rows:
        for scheme in stored_config.schemes(_layer(entry, row)):
            if row.holds(scheme.format):
                try:
                    readings.append(_reading(entry, row, scheme, tensors))
                except FaultError as error:
                    faults.append(error)
    if not readings:
        cause = f"It is stored as {entry.dtype} {list(entry.shape)}, which fits no scheme that the config declares."
        raise faults[0] if faults else FaultError(Fault("config-mismatch", entry.name, cause, REPAIR))

    first = readings[0]
    if any(_meaning(other) != _meaning(first) for other in readings) or (
        stored_config.guessed and _even_reading(first)
    ):
        remedy = stored_config.way_to_choose
        raise FaultError(Fault("ambiguous", entry.name, "Its shapes allow more than one reading.", remedy))
    return max(readings, key=_closeness)


def _closeness(weight: PackedWeight) -> tuple[int, bool]:
    """Several rows may have the same tensors, and differ in what the config says of activations."""
    assert weight.scheme is not None
    return len(weight.stored), weight.scheme.activations in weight.row.activations


def _meaning(weight: PackedWeight) -> object:
    assert weight.scheme is not None
    format, (rows, cols) = weight.scheme.format, weight.matrix_shape
    return format.element, weight.shape, tuple(map(min, format.block_shape(rows, cols), (rows, cols)))


def _even_reading(weight: PackedWeight) -> bool:
    """Whether equal blocks of another size would give the same grid as the partial ones we assumed."""
    assert weight.scheme is not None
    format, shape = weight.scheme.format, weight.matrix_shape
    sides = zip(shape, format.grid(*shape), format.block_shape(*shape), strict=True)
    return not format.fixed and any(count > 1 and size % count == 0 and size % side for size, count, side in sides)


def _reading(codes: Entry, row: LayoutRow, scheme: Scheme, tensors: dict[str, Entry]) -> PackedWeight:
    layer, format = _layer(codes, row), scheme.format
    if (element := _OTHER_FP8.get(codes.dtype, format.element.name)) != format.element.name:
        format = format_of(element, format.block, format.scale_type.name)
    axes = len(row.fields[0].shape(format, 256, 256))
    if len(codes.shape) < axes or 0 in codes.shape:
        raise FaultError(Fault("bad-shape", codes.name, f"{list(codes.shape)} is no shape for codes.", REPAIR))
    stack = codes.shape[:-axes]
    rows, cols = row.fields[0].packing.matrix_shape(codes.shape[-axes:], format.element)

    stored = []
    for field in row.fields:
        entry = tensors.get(layer + field.suffix)
        if entry is not None and field.wanted(scheme):
            stored.append((field, entry))
        elif entry is None and field.wanted(scheme) and not field.optional and field.part != "note":
            if field.part == "input_scale" and not field.needed:  # the weight still decodes
                continue
            raise FaultError(Fault("missing-scale", layer + field.suffix, "This tensor is missing.", REPAIR))
    for field, entry in stored:
        cols = field.true_width(entry, format, cols)
    for field, entry in stored:
        if field.part != "note":
            _require_fit(field, entry, format, stack, (rows, cols))
        if field.part == "scales" and (kind := scale_type_of(entry.dtype, format)) != format.scale_type.name:
            format = format_of(
                format.element.name, format.block, kind, format.outer, format.zero_point, format.rotation
            )
    if format.rotation and cols % format.rotation:
        cause = f"Its width {cols} is not a multiple of {format.rotation}, the columns that are rotated together."
        raise FaultError(Fault("bad-shape", codes.name, cause, REPAIR))

    return PackedWeight(
        layer + row.weight_suffix,
        (*stack, cols, rows) if row.transposed else (*stack, rows, cols),
        tuple(stored),
        row,
        scheme=scheme._replace(format=format),
        transposed=row.transposed,
        row_step=common_step(field.row_step(format) for field, _ in stored),
        parts=frozenset(field.part for field, _ in stored) - {"note"},
        stored_bytes=sum(entry.nbytes for _, entry in stored),
    )


def _require_fit(field: Field, entry: Entry, format: Format, stack: Shape, matrix: tuple[int, int]) -> None:
    if entry.dtype not in field.dtypes and field.part != "codes":
        cause = f"It is {entry.dtype}, but {format.name} needs {' or '.join(field.dtypes)} here."
        raise FaultError(Fault("bad-dtype", entry.name, cause, REPAIR))
    expected = (*stack, *field.shape(format, *matrix))
    # Some writers squeeze scales. That loses nothing, since the config gives the block.
    squeezed = len(entry.shape) != len(expected) and without_ones(entry.shape) == without_ones(expected)
    is_shared = field.shared and not without_ones(entry.shape) and not field.shape(format, *matrix)
    if entry.shape != expected and not squeezed and not is_shared:
        cause = f"Its shape is {list(entry.shape)}, but {format.label} on {list(matrix)} needs {list(expected)}."
        raise FaultError(Fault("bad-shape", entry.name, cause, "Check the block size in the config. " + REPAIR))


def _is_unscaled(name: str, stored_config: StoredConfig) -> bool:
    marked = stored_config.rules and name.endswith(".weight") and stored_config.schemes(name[:-7])
    return stored_config.unscaled_fp8 and not marked and not QUANTIZATION_TENSOR.search(name)
