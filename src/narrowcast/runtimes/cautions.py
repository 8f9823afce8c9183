"""What a user should know of an output that does load."""

from collections.abc import Iterator

from narrowcast.containers.entry import DTYPES
from narrowcast.formats.format import TENSOR
from narrowcast.layouts.row import MODEL
from narrowcast.runtimes.loadable import Loadable
from narrowcast.runtimes.rules.transformers import DEQUANTIZE_ON_LOAD


def cautions(subject: Loadable, model_dtype: str, is_component: bool) -> Iterator[str]:
    """`is_component` says that the model is part of a pipeline."""
    layout, model_type = subject.layout, DTYPES[model_dtype].name
    if layout is None or not subject.layers:
        return
    for layer in subject.kinds:
        scales, narrowed = layer.format.scale_type, layout.narrows_scales_to
        is_cast_to_model = MODEL in layer.row.scale_types and not layout.keeps_scale_types
        if is_cast_to_model and scales.mantissa_bits and model_type not in ("float32", scales.name):
            yield f"Loaders of {layout.name} may round these {scales.name} scales to {model_type}."
        if narrowed and (layer.format.outer or (scales.dtype.itemsize > 1 and scales.name != narrowed)):
            yield f"{layout.name} rounds these float scales to {narrowed} as it loads them, by up to 0.4%."
        is_cast = layer.format.block == TENSOR and layer.format.element.name != "int8"
        if (
            is_cast
            and layer.row.runtimes
            and layer.scheme.activations == "dynamic"
            and layout.input_convention.fp8_scale
        ):
            yield (
                f"On a GPU with FP8, {layer.row.runtimes[0]} casts these layers' inputs with no scale, which clips "
                f"them at {layer.format.element.highest:g}. Choose --activations none, or static with --calibrate."
            )
        if layout.name == "comfyui" and layer.format.element.name == "int8" and layer.scheme.activations == "none":
            yield "ComfyUI rounds the inputs of INT8 layers to 8 bits, although the file asks it not to."
        if layout.name == "gguf" and layer.format.name == "mxfp4" and subject.model.is_diffusion:
            yield "ComfyUI-GGUF decodes MXFP4 slowly, on the CPU. Choose IQ4_XS or Q4_0."
    if layout.name == "compressed-tensors" and subject.model.setting("is_encoder_decoder") and not is_component:
        yield f"To generate with an encoder-decoder model, load it in transformers with {DEQUANTIZE_ON_LOAD}."
