"""Finding the quantized layers among a checkpoint's tensors, from headers and a layout's table."""

import functools
import re
from dataclasses import replace

from narrowcast.containers.bundle import Bundle
from narrowcast.containers.files import DTYPES, Entry
from narrowcast.errors import Fault, FaultError
from narrowcast.formats.arrays import Shape
from narrowcast.formats.table import Format, format_of
from narrowcast.layouts.fields import Field, Scheme, scale_type_of
from narrowcast.layouts.layout import Contents, Declaration, Layout
from narrowcast.layouts.storage import Storage
from narrowcast.layouts.weights import DenseWeight, PackedWeight, UnscaledWeight, common_step

# Tensors that only a quantized layer has, in any layout that we know of.
_QUANTIZATION_TENSOR = re.compile(
    r"(\.(weight_(scale|scale_inv|scale_2|global_scale|dual_scale|packed|zero_point|g_idx)|scale_weight|qweight|qzeros"
    r"|comfy_quant|pre_quant_scale|mul_scale|absmax|quant_state\.\w+|SCB|_weight_(qdata|scale))|_proj_(scale_inv|weight_scale|blocks|scales))$"
)
# Configs say only "FP8"; the tensor says which.
_OTHER_FP8 = {"F8_E5M2": "e5m2", "F8_E4M3FNUZ": "e4m3fnuz"}
_REPAIR = "Download the model again, or quantize it again from its source."


def read_contents(bundle: Bundle, layout: Layout | None, declaration: Declaration | None) -> Contents:
    if layout and (own := layout.read(bundle)):
        return own
    contents, rest = Contents(), dict(bundle.tensors)
    if layout and declaration:
        _take_layers(contents, rest, layout, declaration)
        if declaration.assumed and any("zero_points" in weight.parts for weight in contents.weights.values()):
            cause = f"It has no config, so narrowcast assumes that {declaration.assumed}."
            remedy = "If they are not, every weight is off by one step: put its config.json beside it."
            contents.faults.append(Fault("assumed-config", bundle.label, cause, remedy, fatal=False))
        for name in declaration.consumed:
            rest.pop(name, None)
        stored_kv = tuple(layout.kv_scales.values())
        for name in [name for name in rest if name.endswith(stored_kv)]:
            ours, theirs = next(pair for pair in layout.kv_scales.items() if name.endswith(pair[1]))
            contents.kv_scales[name.removesuffix(theirs) + ours] = rest.pop(name)
    for name, entry in rest.items():
        if declaration and _is_unscaled(entry, declaration):
            contents.weights[name] = UnscaledWeight.of(entry)
        elif fault := _stray(entry, layout):
            contents.faults.append(fault)
        elif name in contents.weights:
            contents.faults.append(Fault("duplicate-tensor", name, "It is stored both dense and quantized.", _REPAIR))
        else:
            contents.weights[name] = DenseWeight.of(entry)
    return contents


def _take_layers(contents: Contents, rest: dict[str, Entry], layout: Layout, declaration: Declaration) -> None:
    # For each type of codes: the rows that have it, with the endings of their codes and of their scales.
    by_dtype: dict[str, list[tuple[Storage, str, str]]] = {}
    for storage in layout.storages:
        if declaration.tags and storage.tag not in declaration.tags:
            continue
        codes = storage.fields[0]
        scales = next((known for known in storage.fields if known.part == "scales"), codes)
        others = _OTHER_FP8 if storage.element == "e4m3" and "F8_E4M3" in codes.dtypes else ()
        for dtype in (*codes.dtypes, *others):
            by_dtype.setdefault(dtype, []).append((storage, codes.suffix, scales.suffix))

    seen: dict[object, PackedWeight] = {}
    for entry in list(rest.values()):
        storages = [
            storage
            for storage, codes_end, scales_end in by_dtype.get(entry.dtype, ())
            if entry.name.endswith(codes_end) and entry.name.removesuffix(codes_end) + scales_end in rest
        ]
        if not storages or entry.name not in rest:
            continue
        try:
            weight = _reading_like_others(entry, storages, rest, declaration, seen)
        except FaultError as error:
            contents.faults.append(error.fault)
            for storage in storages:
                for known in storage.fields:
                    rest.pop(_layer(entry, storage) + known.suffix, None)
            continue
        contents.weights[weight.name] = weight
        for _, taken in weight.stored:
            del rest[taken.name]
        inner_bias = entry.name.removesuffix("weight") + "bias"
        if entry.name.endswith(".weight") and entry.name != weight.name and inner_bias in rest:
            contents.weights[f"{weight.layer}.bias"] = DenseWeight.of(rest.pop(inner_bias), f"{weight.layer}.bias")
        contents.extras += [rest.pop(name) for suffix in layout.extras if (name := weight.layer + suffix) in rest]


def _layer(entry: Entry, storage: Storage) -> str:
    return entry.name.removesuffix(storage.fields[0].suffix)


def _reading_like_others(
    entry: Entry,
    storages: list[Storage],
    tensors: dict[str, Entry],
    declaration: Declaration,
    seen: dict[object, PackedWeight],
) -> PackedWeight:
    """Thousands of experts differ only in name, so each kind of layer is worked out once."""
    kind: list[object] = [*storages]
    for codes_end, endings in _endings(*storages).items():
        layer = entry.name.removesuffix(codes_end)
        kind += declaration.schemes(layer)
        kind += [(part := tensors.get(layer + ending)) and (part.dtype, part.shape) for ending in endings]
    if (first := seen.get(key := tuple(kind))) is None:
        seen[key] = _best_reading(entry, storages, tensors, declaration)
        return seen[key]
    codes, first_entry = first.stored[0]
    layer, first_layer = entry.name.removesuffix(codes.suffix), first_entry.name.removesuffix(codes.suffix)
    stored = tuple([(known, tensors[layer + known.suffix]) for known, _ in first.stored])
    assert first.scheme is not None
    format, cols = first.scheme.format, first.matrix_shape[1]
    if any(known.true_width(part, format, cols) != cols for known, part in stored):  # only the data shows this
        return _best_reading(entry, storages, tensors, declaration)
    return replace(first, name=layer + first.name.removeprefix(first_layer), stored=stored)


@functools.cache
def _endings(*storages: Storage) -> dict[str, set[str]]:
    """For each ending of codes, those of all the tensors that may belong with them."""
    endings: dict[str, set[str]] = {}
    for storage in storages:
        endings.setdefault(storage.fields[0].suffix, set()).update(known.suffix for known in storage.fields)
    return endings


def _best_reading(
    entry: Entry, storages: list[Storage], tensors: dict[str, Entry], declaration: Declaration
) -> PackedWeight:
    readings, faults = [], []
    for storage in storages:
        for scheme in declaration.schemes(_layer(entry, storage)):
            if storage.holds(scheme.format):
                try:
                    readings.append(_reading(entry, storage, scheme, tensors))
                except FaultError as error:
                    faults.append(error)
    if not readings:
        cause = f"It is stored as {entry.dtype} {list(entry.shape)}, which fits no scheme that the config declares."
        raise faults[0] if faults else FaultError(Fault("config-mismatch", entry.name, cause, _REPAIR))

    first = readings[0]
    if any(_meaning(other) != _meaning(first) for other in readings) or (declaration.guessed and _even_reading(first)):
        remedy = declaration.way_to_choose
        raise FaultError(Fault("ambiguous", entry.name, "Its shapes allow more than one reading.", remedy))
    return max(readings, key=lambda reading: len(reading.stored))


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


def _reading(codes: Entry, storage: Storage, scheme: Scheme, tensors: dict[str, Entry]) -> PackedWeight:
    layer, format = _layer(codes, storage), scheme.format
    if (element := _OTHER_FP8.get(codes.dtype, format.element.name)) != format.element.name:
        format = format_of(element, format.block, format.scale_type.name)
    axes = len(storage.fields[0].shape(format, 256, 256))
    if len(codes.shape) < axes or 0 in codes.shape:
        raise FaultError(Fault("bad-shape", codes.name, f"{list(codes.shape)} is no shape for codes.", _REPAIR))
    stack = codes.shape[:-axes]
    rows, cols = storage.fields[0].packing.matrix_shape(codes.shape[-axes:], format.element)

    stored = []
    for known in storage.fields:
        entry = tensors.get(layer + known.suffix)
        if entry is not None and known.wanted(scheme):
            stored.append((known, entry))
        elif entry is None and known.wanted(scheme) and not known.optional and known.part != "note":
            if known.part == "input_scale" and not known.needed:  # the weight still decodes
                continue
            raise FaultError(Fault("missing-scale", layer + known.suffix, "This tensor is missing.", _REPAIR))
    for known, entry in stored:
        cols = known.true_width(entry, format, cols)
    for known, entry in stored:
        if known.part != "note":
            _require_fit(known, entry, format, stack, (rows, cols))
        if known.part == "scales" and (kind := scale_type_of(entry.dtype, format)) != format.scale_type.name:
            format = format_of(format.element.name, format.block, kind, format.outer, format.zero_point)

    return PackedWeight(
        layer + storage.weight_suffix,
        (*stack, cols, rows) if storage.transposed else (*stack, rows, cols),
        tuple(stored),
        scheme=scheme._replace(format=format),
        transposed=storage.transposed,
        row_step=common_step(known.row_step(format) for known, _ in stored),
        parts=frozenset(known.part for known, _ in stored) - {"note"},
        stored_bytes=sum(entry.nbytes for _, entry in stored),
    )


def _require_fit(known: Field, entry: Entry, format: Format, stack: Shape, matrix: tuple[int, int]) -> None:
    if entry.dtype not in known.dtypes and known.part != "codes":
        cause = f"It is {entry.dtype}, but {format.name} needs {' or '.join(known.dtypes)} here."
        raise FaultError(Fault("bad-dtype", entry.name, cause, _REPAIR))
    expected = (*stack, *known.shape(format, *matrix))
    # Some writers squeeze scales. That loses nothing, since the config gives the block.
    squeezed = len(entry.shape) != len(expected) and _without_ones(entry.shape) == _without_ones(expected)
    if entry.shape != expected and not squeezed:
        cause = f"Its shape is {list(entry.shape)}, but {format.label} on {list(matrix)} needs {list(expected)}."
        raise FaultError(Fault("bad-shape", entry.name, cause, "Check the block size in the config. " + _REPAIR))


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _is_unscaled(entry: Entry, declaration: Declaration) -> bool:
    marked = declaration.rules and entry.name.endswith(".weight") and declaration.schemes(entry.name[:-7])
    is_fp8 = entry.dtype in ("F8_E4M3", "F8_E5M2") and not _QUANTIZATION_TENSOR.search(entry.name)
    return declaration.unscaled_fp8 and is_fp8 and not marked


def _stray(entry: Entry, layout: Layout | None) -> Fault | None:
    """The fault in passing a tensor on as a dense one, if there is any."""
    narrow = DTYPES[entry.dtype].itemsize == 1 and entry.dtype != "BOOL" and not entry.sub_byte
    is_codes = entry.dtype.startswith("F8") or (entry.name.endswith(".weight") and len(entry.shape) > 1 and narrow)
    is_codes |= entry.dtype in ("I32", "U32") and entry.name.endswith(".weight") and len(entry.shape) > 1
    marked = _QUANTIZATION_TENSOR.search(entry.name)
    if not (is_codes or marked):
        return None
    if layout is None:
        remedy = "Put the model's config.json beside it, or name the layout with --from-layout."
        return Fault("unknown-layout", entry.name, "It belongs to a quantized layer, but no config says how.", remedy)
    if marked and not entry.name.endswith(("packed", "qweight", "blocks")):
        cause = f"It belongs to no quantized weight that the {layout.name} layout can hold."
        return Fault("orphan-scale", entry.name, cause, _REPAIR)
    return Fault("missing-scale", entry.name, f"It holds {entry.dtype} codes, but its scale is missing.", _REPAIR)
