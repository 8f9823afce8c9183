"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import msgspec

from narrowcast.containers.entry import Entry
from narrowcast.containers.model_files import ModelFiles
from narrowcast.layouts.config import OutputConfig, StoredConfig, WrittenModel, parse_config, unsupported
from narrowcast.layouts.layout import Contents, Layout
from narrowcast.layouts.packings.awq_variants import MARLIN, marlin_row
from narrowcast.layouts.packings.int32_words import (
    FIRST_ZERO_POINTS,
    PLANAR_WIDTHS,
    WIDTHS,
    Words,
    gptq_rows,
    integer_config,
    integer_scheme,
)
from narrowcast.layouts.quirks.early_configs import config_in_either_file
from narrowcast.layouts.quirks.zero_point_labels import zero_point_faults
from narrowcast.layouts.row import DECODED, SERVERS, LayoutRow
from narrowcast.layouts.skip_syntax import SkipList, exact_or_regex
from narrowcast.models.declaring import every_name, is_asked_about
from narrowcast.models.families import is_in_by_out
from narrowcast.models.names import IN_BLOCK
from narrowcast.models.projections import members_of, single_expert
from narrowcast.models.roles import HEAD, OUTPUT_HEAD
from narrowcast.weights.views import Transposed


class _Override(msgspec.Struct):
    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None


class _GptqConfig(msgspec.Struct):
    bits: int | None = None
    wbits: int = 4
    group_size: int | None = None
    groupsize: int = 128
    quant_method: str = ""
    pack_dtype: str = "int32"
    rotation: str | None = None
    meta: dict[str, Any] | None = None
    sym: bool = True
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    dynamic: dict[str, _Override] | None = None


# GPTQModel lowers zero points a word at a time, and other tools one by one. They differ only where one is 0.
_FIRST, _FIRST_BY_WORDS, _SECOND, _PLANAR = "gptq", "gptq, by words", "gptq_v2", "gptq_p"
_WORD_TYPES = ("int32", "int16", "int8", "int64")
_HINTS = (".workspace", ".activation_global_scale_bits")
_SHOWN: dict[str, Any] = {"runtimes": (*SERVERS, "GPTQModel"), "evidence": DECODED.format("auto-round")}


def _rows() -> Iterator[LayoutRow]:
    yield from gptq_rows(_FIRST, 1, True, **_SHOWN)
    yield from gptq_rows(_SECOND, 0, True, writes=False)
    yield from gptq_rows(_FIRST_BY_WORDS, 1, True, (4, 8, 2), Words(borrows=True), writes=False, **_SHOWN)
    yield from gptq_rows(_FIRST_BY_WORDS, 1, True, (3,), writes=False, **_SHOWN)
    yield from gptq_rows(_PLANAR, 0, True, (4, 8, 2), writes=False)
    yield from gptq_rows(_PLANAR, 0, True, (3,), Words(planar=True), writes=False)
    for tag, lowered_by in ((_FIRST, 1), (_FIRST_BY_WORDS, 1), (_SECOND, 0), (_PLANAR, 0)):
        yield from gptq_rows(tag, lowered_by, True, PLANAR_WIDTHS, Words(planar=True), writes=False)
        for size in (16, 8, 64):
            yield from gptq_rows(tag, lowered_by, True, (4, 8, 2), Words(size, borrows=bool(lowered_by)), writes=False)
    yield marlin_row(".B", ".s")


class Gptq(Layout):
    name = "gptq"
    tables = MappingProxyType({HEAD: ()})
    methods = ("gptq", "gptq-marlin", "auto-gptq")
    rank = 70
    skip_list = SkipList(exact_or_regex, blocks_only=True)
    config_file = "quantize_config.json"
    rows = tuple(_rows())

    def claims(self, config: Mapping[str, Any]) -> bool:
        """The first Marlin files give their packing as the method."""
        return super().claims(config) or (config.get("quant_method") == MARLIN and "group_size" in config)

    def config_of(self, files: ModelFiles) -> Mapping[str, Any]:
        return config_in_either_file(self, files)

    def amend(self, files: ModelFiles, contents: Contents, rest: dict[str, Entry]) -> None:
        contents.faults += zero_point_faults(files, contents)
        for weight in [weight for weight in contents.weights.values() if weight.scheme]:
            contents.hints += [rest.pop(name) for suffix in _HINTS if (name := weight.layer + suffix) in rest]
            if is_in_by_out(
                weight.layer, files.config.get("model_type")
            ):  # GPTQ packs it like any other, so its dense form is turned
                contents.weights[weight.name] = Transposed.of(
                    replace(weight, shape=weight.shape[::-1], transposed=True)
                )

    def stored_config(self, files: ModelFiles) -> StoredConfig:
        stored_config = super().stored_config(files)
        for name in files.tensors:
            if name.endswith(".qweight") and name.removesuffix("qweight") + "zeros" in files.tensors:
                raise unsupported(files.label, "the float zero points of the first GPTQ-for-LLaMa")
        return stored_config

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        config = parse_config(given, _GptqConfig, subject)
        tag = _tag(config, subject)
        bits, group_size = config.bits or config.wbits, config.group_size or config.groupsize
        widths = (4,) if tag == MARLIN else (*WIDTHS, *PLANAR_WIDTHS) if "32" in config.pack_dtype else (2, 4, 8)
        rules, ignored = [], []
        for key, own in (config.dynamic or {}).items():
            if key.startswith("-:"):
                ignored.append(f"re:{key[2:]}")
                continue
            symmetric = config.sym if own.sym is None else own.sym
            scheme = integer_scheme(own.bits or bits, own.group_size or group_size, symmetric, subject, widths)
            rules.append((f"re:{key.removeprefix('+:')}", scheme))
        usual = integer_scheme(bits, group_size, config.sym or tag == MARLIN, subject, widths)
        return StoredConfig.of(
            subject, [usual], rules, ignored, tags=(tag,), assumed=None if given else FIRST_ZERO_POINTS
        )

    def write_config(self, written: WrittenModel) -> OutputConfig:
        ((scheme, _),) = written.groups
        config = {
            "quant_method": self.name,
            **integer_config(scheme.format),
            "sym": not scheme.format.zero_point,
            "desc_act": written.reordered,
            "checkpoint_format": "gptq",
            OUTPUT_HEAD: OUTPUT_HEAD in written.quantized,
        }
        if listed := _quantized_modules(written):
            config["modules_in_block_to_quantize"] = [listed]
        if inside := [layer for layer in written.dense if IN_BLOCK.search(f"{layer}.")]:
            config["dynamic"] = {f"-:{re.escape(layer)}$": {} for layer in inside}
        return OutputConfig(config, {self.config_file: config})


def _tag(config: _GptqConfig, subject: str) -> str:
    is_marlin = config.is_marlin_format or config.quant_method == MARLIN
    tag = MARLIN if is_marlin else (config.checkpoint_format or config.format or _FIRST).lower()
    if tag not in (_FIRST, _SECOND, _PLANAR, MARLIN):
        raise unsupported(subject, f"GPTQ in the {tag} format")
    if config.pack_dtype.removeprefix("torch.") not in _WORD_TYPES:
        raise unsupported(subject, f"GPTQ in words of {config.pack_dtype}")
    if config.rotation:  # GPTQModel then turns each down projection's input
        raise unsupported(subject, "a rotation that is applied at run time")
    is_gptqmodels = "gptqmodel" in str((config.meta or {}).get("quantizer"))
    is_symmetric = config.sym and all(own.sym is not False for own in (config.dynamic or {}).values())
    return _FIRST_BY_WORDS if tag == _FIRST and is_gptqmodels and not is_symmetric else tag


def _quantized_modules(written: WrittenModel) -> list[str]:
    """Without this list vLLM goes by the tensors' names, and misses a layer that it renames or that is stored fused."""
    listed: list[str] = []
    for layer in written.quantized if written.model.kinds else ():
        if not is_asked_about(layer):  # loaders match the ends of names, which keeps thousands of experts' short
            listed.append(IN_BLOCK.split(layer, 1)[-1])
        elif single_expert(layer):
            listed += every_name(written.model, layer)
        else:
            for name in every_name(written.model, layer):  # a fused module is asked about by its members
                listed += [name, *members_of(name), f"{name.rpartition('.')[0]}.{layer.rpartition('.')[2]}".lstrip(".")]
    return list(dict.fromkeys(listed))
