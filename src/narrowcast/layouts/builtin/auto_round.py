"""AutoRound (`inc` in vLLM): integers in GPTQ's or AWQ's packing, and MX floats."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from narrowcast.containers.entry import Entry
from narrowcast.containers.model_files import ModelFiles
from narrowcast.formats.format import Scheme
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.config import OutputConfig, StoredConfig, WrittenModel, bad_config, parse_config, unsupported
from narrowcast.layouts.fields import EXPONENTS, Field, codes
from narrowcast.layouts.layout import Contents, InputConvention, Layout
from narrowcast.layouts.packings.int32_words import (
    FIRST_ZERO_POINTS,
    awq_row,
    gptq_rows,
    integer_config,
    integer_scheme,
)
from narrowcast.layouts.quirks.zero_point_labels import zero_point_faults
from narrowcast.layouts.row import DECODED, SERVERS, LayoutRow, standard
from narrowcast.layouts.skip_syntax import SkipList, exact_or_regex
from narrowcast.models.declaring import every_name
from narrowcast.models.names import IN_BLOCK
from narrowcast.models.projections import omni_name


class _LayerSettings(msgspec.Struct):
    bits: int | None = None
    group_size: int | list[int] | None = None
    sym: bool | None = None
    data_type: str | None = None
    act_bits: int | None = None


class _AutoRoundConfig(_LayerSettings):
    weight_bits: int | None = None
    packing_format: str | None = None
    backend: str | None = None
    block_name_to_quantize: str | list[str] | None = None
    extra_config: dict[str, _LayerSettings] | None = None


_GPTQ, _AWQ, _TRUE_ZEROS, _MX = (f"auto_round{end}" for end in (":auto_gptq", ":auto_awq", "", ":llm_compressor"))
# Older configs name the kernel that they were packed for.
_PACKING_NAMES = (
    *("auto_round", "auto_gptq", "gptq", "auto_awq", "awq", "llm_compressor", "mx_fp", "mxfp4", "mxfp8"),
    *("exllamav2", "tritonv2", "triton", "gptqmodel"),
    *(f"{maker}:{kernel}" for maker in ("gptq", "auto_gptq", "gptqmodel") for kernel in ("exllamav2", "tritonv2")),
)
_DECODED = DECODED.format("auto-round")
_SHOWN: dict[str, Any] = {"runtimes": ("transformers", *SERVERS, "diffusers", "vllm-omni"), "evidence": _DECODED}


def _mx(name: str, stored: Field, *runtimes: str) -> LayoutRow:
    return standard(name, stored, EXPONENTS, activations=("dynamic",), tag=_MX, runtimes=runtimes, evidence=_DECODED)


class AutoRound(Layout):
    name = "auto-round"
    methods = ("inc", "auto-round", "intel/auto-round")
    skip_list = SkipList(exact_or_regex, blocks_only=True)
    input_convention = InputConvention("floor")
    rows = (
        *gptq_rows(_GPTQ, 1, False, writes_zero_points=False, **_SHOWN),
        awq_row(_AWQ, **_SHOWN),
        *gptq_rows(_TRUE_ZEROS, 0, False, writes=False),
        _mx("mxfp8", codes(".weight", "F8_E4M3"), "transformers", "vLLM", "diffusers", "vllm-omni"),
        _mx("mxfp4", codes(".weight_packed", "U8"), "transformers", "vLLM", "diffusers"),
    )

    def amend(self, files: ModelFiles, contents: Contents, rest: dict[str, Entry]) -> None:
        contents.faults += zero_point_faults(files, contents)

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        config = parse_config(given, _AutoRoundConfig, subject)
        if config.bits and config.weight_bits and config.bits != config.weight_bits:
            raise bad_config(subject, f"bits is {config.bits} but weight_bits is {config.weight_bits}")
        config.bits = config.bits or config.weight_bits or 4
        packing = (config.packing_format or (config.backend if config.backend != "auto" else None) or _GPTQ).lower()
        if packing.removeprefix("auto_round:") not in _PACKING_NAMES:
            raise unsupported(subject, f"AutoRound's packing format '{packing}'")
        tag = _AWQ if "awq" in packing else _GPTQ if "gptq" in packing and "gptqmodel" not in packing else _TRUE_ZEROS

        rules, ignored = [], []
        for name, own in (config.extra_config or {}).items():
            pattern = f"re:.*?(?:{name})" if re.search(r"[*+?^$()\[\]{}|\\]", name) else name
            if (own.bits or 0) >= 16:
                ignored.append(pattern)
            else:
                rules.append((pattern, _scheme(own, config, subject)))
        blocks = config.block_name_to_quantize
        prefixes = [name.strip() for name in blocks.split(",")] if isinstance(blocks, str) else blocks or []
        usual = [_scheme(config, config, subject)]
        if not given:
            usual += [Scheme(FORMATS[name], "dynamic") for name in ("mxfp8", "mxfp4")]
        assumed = None if given else FIRST_ZERO_POINTS
        return StoredConfig.of(subject, usual, rules, ignored, tags=(tag, _MX), within=prefixes, assumed=assumed)

    def write_config(self, written: WrittenModel) -> OutputConfig:
        ((scheme, row),) = written.groups
        format = scheme.format
        one_of_each = {IN_BLOCK.split(layer)[0]: layer for layer in written.quantized}
        names = [name for layer in one_of_each.values() for name in every_name(written.model, layer)]
        blocks = tuple(dict.fromkeys(IN_BLOCK.split(name)[0] for name in names))
        config = {
            "quant_method": self.name,
            "packing_format": row.tag,
            **integer_config(format),
            "sym": not format.zero_point,
            "data_type": "int" if format.element.integer else "mx_fp",
            "block_name_to_quantize": ",".join(blocks),
        }
        if row.tag == _MX:
            inputs = {"bits": format.element.bits, "data_type": "mx_fp", "group_size": 32, "dynamic": True, "sym": True}
            config |= {f"act_{key}": value for key, value in inputs.items()}
        if inside := [layer for layer in written.dense if layer.startswith(blocks)]:
            if written.model.is_diffusion:
                inside += _omni_keys(inside, written)
            config["extra_config"] = {layer: {"bits": 16, "act_bits": 16, "data_type": "float"} for layer in inside}
        return OutputConfig(config, {"quantization_config.json": config})


def _omni_keys(dense: list[str], written: WrittenModel) -> list[str]:
    """vllm-omni's names for these layers. diffusers has no such layers, and so takes each key for an expression."""
    quantized = "\n".join(written.quantized)
    names = [omni_name(layer) for layer in dense if omni_name(layer) != layer]
    return [f"^{re.escape(name)}$" if name in quantized else name for name in names]


def _scheme(own: _LayerSettings, usual: _LayerSettings, subject: str) -> Scheme:
    bits, kind = own.bits or usual.bits or 4, (own.data_type or usual.data_type or "int").lower()
    if re.fullmatch(r"mx_fp[48]?(_rceil|_sym)?", kind) and bits in (4, 8):
        inputs = own.act_bits or usual.act_bits or bits
        return Scheme(FORMATS[f"mxfp{bits}"], "dynamic" if inputs == bits else "mxfp8" if inputs == 8 else "none")
    size = own.group_size or usual.group_size or 128
    if kind not in ("int", "int_sym", "int_asym") or isinstance(size, list):
        raise unsupported(subject, f"AutoRound's {bits}-bit data type '{kind}'")
    return integer_scheme(bits, size, usual.sym is not False if own.sym is None else own.sym, subject)
