"""Which formats suit a model, for a user who has named none. Each is planned, so what is said of it holds."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from narrowcast.checkpoint.source import Source
from narrowcast.containers import gguf
from narrowcast.errors import NarrowcastError, NoFormatError
from narrowcast.io.destination import Destination
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.plan.files import lay_out
from narrowcast.plan.pipelines import QuantizeRequest, plan_components
from narrowcast.plan.selection import Skips
from narrowcast.plan.summary import report
from narrowcast.plan.targets import default_layout
from narrowcast.recipes.build import config_from_flags
from narrowcast.runtimes.defaults import LAST_RESORT
from narrowcast.runtimes.run_lines import HUB_LIBRARIES


class _Suggestion(NamedTuple):
    format: str
    why: str
    oldest: int = 0  # the compute capabilities on which that is true
    newest: int = 999


_SUGGESTIONS = (
    _Suggestion("fp8", "loses little; multiplied in 8 bits on sm89 or newer", 89),
    _Suggestion("int8", "loses little; multiplied in 8 bits on GPUs that have no FP8", 75, 88),
    _Suggestion("nvfp4", "4-bit floats, native on sm100 or newer; add --calibrate", 100),
    _Suggestion("int4", "4-bit weights for older GPUs; add --calibrate", 75, 99),
    _Suggestion("Q8_0", "8-bit GGUF, which loses little"),
    _Suggestion("Q4_K_M", "the usual GGUF, for any CPU or GPU; add --calibrate"),
    _Suggestion("affine8", "for Apple machines; loses little"),
    _Suggestion("affine4", "for Apple machines; add --calibrate"),
)


def suggestions_for(
    source: Source, request: QuantizeRequest, destination: Destination, gpu: int | None
) -> NoFormatError:
    """`request` has the user's other wishes."""
    is_quantized = any(component.is_quantized for component in source.components)
    label = source.label + ", though it is quantized already and would be rounded twice" * is_quantized
    return NoFormatError(label, list(_suitable(source, request, destination, gpu)))


def _suitable(
    source: Source, request: QuantizeRequest, destination: Destination, gpu: int | None
) -> Iterator[dict[str, Any]]:
    for candidate in _SUGGESTIONS:
        if gpu is not None and (
            candidate.format.startswith("affine") or not candidate.oldest <= gpu <= candidate.newest
        ):
            continue
        config = config_from_flags(candidate.format, {})
        assert config is not None
        # What is said of a format holds where it is usually served.
        wanted = request.layout or (LAYOUTS[LAST_RESORT] if destination.suffix == gguf.CONTAINER.suffix else None)
        usual = default_layout(source.components[0], config)
        if wanted and wanted is not usual and {wanted.name, usual.name} & set(HUB_LIBRARIES):
            continue
        try:
            plans = plan_components(source, replace(request, config=config, skips=Skips(request.skips.texts)))
            document = report(lay_out(source, [replace(own, gpu=gpu) for own in plans], destination, None), False)
        except NarrowcastError:
            continue
        changed = [component for component in document["components"] if component["quantized"]]
        untried = [f"{entry['runtime']} (not verified)" for own in changed[:1] for entry in own["not_verified"]]
        if runtimes := changed and (changed[0]["runtimes"] or untried):
            yield {
                "format": candidate.format,
                "bytes": document["output_bytes"],
                "runtimes": runtimes,
                "why": candidate.why,
            }
