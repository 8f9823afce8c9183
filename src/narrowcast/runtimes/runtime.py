"""What is known of a runtime: the models that it serves, and the valid checkpoints that it fails on."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from narrowcast.findings import ERROR, Finding
from narrowcast.models import roles
from narrowcast.models.model_map import ModelMap
from narrowcast.models.names import DENOISER_PREFIX
from narrowcast.models.projections import looks_like_experts, single_expert
from narrowcast.runtimes.hardware import Needs
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.weights.weight import Weight


@dataclass(frozen=True)
class Rule:
    """A failure on some layers."""

    layouts: tuple[str, ...]
    formats: tuple[str, ...]  # empty for all
    text: str  # follows the runtime's name
    applies: Callable[[Layer], object] = lambda _: True
    severity: str = ERROR  # WARNING where its version or its settings decide
    unless: Callable[[Loadable], object] = lambda _: False  # the model is an exception

    def finding(self, subject: Loadable, runtime: str) -> Finding | None:
        for layer in () if self.unless(subject) else subject.kinds:
            if (not self.formats or layer.format.name in self.formats) and self.applies(layer):
                cause = f"{runtime} {self.text} ({layer.format.label}, such as {layer.weight.layer})."
                return Finding.of("runtime-caveat", layer.weight.layer, cause, self.severity)
        return None


@dataclass(frozen=True)
class ModelRule:
    """A failure on a whole checkpoint, most often for what its config says."""

    layouts: tuple[str, ...]  # empty for all
    text: str
    applies: Callable[[Loadable], object]
    code: str = "runtime-config"
    severity: str | None = None  # by default, the code's

    def finding(self, subject: Loadable, runtime: str) -> Finding | None:
        if not self.applies(subject):
            return None
        return Finding.of(self.code, subject.label, f"{runtime} {self.text}.", self.severity)


@dataclass(frozen=True)
class ExpectsCodes:
    """A failure on a matrix that is dense."""

    layouts: tuple[str, ...]
    text: str  # follows "NAME is dense, but RUNTIME"
    applies: Callable[[Weight, Loadable], object]

    def finding(self, subject: Loadable, runtime: str) -> Finding | None:
        quantized = {layer.weight.name for layer in subject.layers}
        for weight in subject.weights if subject.model.is_diffusion else ():
            if len(weight.shape) == 2 and weight.name not in quantized and self.applies(weight, subject):
                cause = f"{weight.layer} is dense, but {runtime} {self.text}."
                return Finding.of("runtime-caveat", weight.layer, cause)
        return None


@dataclass(frozen=True)
class Demand:
    """Layers of a diffusion model that a runtime needs dense; or quantized, where their role leaves that open."""

    layouts: tuple[str, ...]
    pattern: str  # searched for in `.layer.name.`, under each of the layer's names
    why: str  # shown as the reason
    is_quantized: bool = False
    families: tuple[str, ...] = ()  # empty for all
    formats: tuple[str, ...] = ()  # likewise
    is_required: bool = False  # quantized whatever its role, since the runtime fails otherwise

    def covers(self, layer: str, model: ModelMap, layout: str, format: str) -> bool:
        if layout not in self.layouts or format not in (self.formats or (format,)):
            return False
        if not model.has_demands or model.family.name not in (self.families or (model.family.name,)):
            return False
        return any(re.search(self.pattern, f".{name}.") for name in (layer, *model.aliases(layer)))

    def finding(self, subject: Loadable, runtime: str) -> Finding | None:
        """For a layer that had to stay dense and did not, or had to be quantized and is not."""
        if self.is_required and (layout := subject.layout):
            expected = ExpectsCodes(
                self.layouts, self.why, lambda weight, _: self.covers(weight.layer, subject.as_stored, layout.name, "")
            )
            return expected.finding(subject, runtime)
        for layer in subject.kinds if subject.layout and not self.is_quantized else ():
            name = layer.weight.layer
            if subject.layout and self.covers(name, subject.as_stored, subject.layout.name, layer.format.name):
                return Finding.of("runtime-caveat", name, f"{runtime} needs {name} dense: {self.why}.")
        return None


@dataclass
class Runtime:
    """Which rows it loads is said by the rows themselves. One that has nothing more to say needs no record."""

    name: str
    rules: Sequence[Rule | ModelRule | ExpectsCodes | Demand] = ()  # a demand among them is reported, and not met
    is_judged: bool = False  # the table of verdicts says which architectures its real loader has taken
    runs_gguf_rows: bool = False  # the table of `models.gguf.verified` says which architectures it has run
    version: str = ""  # whose source was read, if no judge runs it
    read_for: Collection[str] = ()  # the values of model_type whose loaders were read in that source
    needs: tuple[Needs, ...] = ()  # of a GPU
    fuses: bool = True  # it merges siblings such as q, k and v into one matrix
    serves_diffusion: bool = True
    reads_params: bool = False  # it has a loader for Mistral's own form
    unserved: tuple[str, ...] = ()  # values of model_type
    only_layout: str | None = None  # it loads nothing else, not even dense safetensors
    has_family_table: bool = False  # it serves diffusion models, and `diffusion` has the verdicts of its loader
    demands: tuple[Demand, ...] = ()  # which the planner meets, whenever it writes one of their layouts
    # Layouts that are written for others, whose rows do not name it. Only its table says what it takes of them.
    borrows: tuple[str, ...] = ()
    leaves_encoders_to: str | None = None  # the runtime that loads the text encoders of its pipelines
    config_findings: Callable[[Loadable], Iterable[Finding]] = lambda _: ()  # on the model's settings, even if dense
    may_load: Callable[[Loadable], bool] = lambda _: False  # its loader has a branch for this, though no row names it


def only_denoisers(*layouts: str) -> ModelRule:
    text = "is known to load only diffusion models from this layout"
    return ModelRule(layouts, text, lambda subject: not subject.model.is_diffusion, "runtime-unknown")


def only_diffusers_folders(*layouts: str) -> ModelRule:
    def is_another_form(subject: Loadable) -> bool:
        has_prefix = any(DENOISER_PREFIX.match(layer.weight.name) for layer in subject.kinds)
        has_config = subject.has_config_file and "_class_name" in subject.model.config
        return subject.model.is_diffusion and (has_prefix or not has_config)

    text = "needs a diffusers folder. Start from the model's diffusers checkpoint, and name a folder as the output"
    return ModelRule(layouts, text, is_another_form)


def is_linear(weight: Weight, subject: Loadable) -> bool:
    return subject.as_stored.role(weight) is roles.LINEAR


def is_expert(layer: Layer) -> bool:
    return looks_like_experts(layer.weight) or single_expert(layer.weight.layer) is not None


def has_partial_blocks(layer: Layer) -> bool:
    return layer.is_partial(0) or layer.is_partial(1)
