"""A diffusers pipeline around streamed denoisers, which makes one sample for each prompt."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

from narrowcast.calibration.diffusion.denoiser import Room, StreamedDenoiser
from narrowcast.calibration.diffusion.encoders import TEXT_ENCODER, Encodings
from narrowcast.calibration.diffusion.sampling import Sampling
from narrowcast.checkpoint.source import Component, Source
from narrowcast.containers.entry import DTYPES
from narrowcast.errors import InvalidValueError, NarrowcastError, first_line
from narrowcast.io.listing import PIPELINE_INDEX
from narrowcast.models.names import DENOISERS
from narrowcast.torch.loading.configs import hub_arguments
from narrowcast.torch.loading.load_model import load_component

_OTHERWISE = (
    "To calibrate it, give --activation-stats from narrowcast.record_activations; to judge it, use 'narrowcast diff'."
)
_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
_VARIANT = re.compile(r"[a-z_]+\.(\w+)(-\d+-of-\d+)?\.safetensors")


class Interrupted(Exception):
    """Raised by a hook that has seen enough."""


def denoisers_of(source: Source) -> dict[str, StreamedDenoiser]:
    found = {own.folder: StreamedDenoiser(own, own) for own in source.components if own.folder in DENOISERS}
    if not found:
        raise InvalidValueError(f"{source.label}: This pipeline has no {' or '.join(DENOISERS)} to run. {_OTHERWISE}")
    return found


class PromptedPipeline:
    """Making one reads no weight, and refuses a pipeline that cannot run on these prompts and settings alone."""

    def __init__(
        self, source: Source, denoisers: Mapping[str, StreamedDenoiser], prompts: Sequence[str], sampling: Sampling
    ) -> None:
        self.source, self.denoisers, self.prompts, self._sampling = source, denoisers, prompts, sampling
        self._index = source.side_files[PIPELINE_INDEX].read_json()
        name = str(self._index.get("_class_name"))
        with _quietly():
            self._kind: Any = getattr(diffusers, name, None)
        if not isinstance(self._kind, type) or not issubclass(self._kind, diffusers.DiffusionPipeline):
            raise InvalidValueError(f"{source.label}: diffusers has no pipeline called {name}. Upgrade diffusers.")
        self._accepted = inspect.signature(self._kind.__call__).parameters
        if need := _other_need(self._accepted):
            raise InvalidValueError(f"{source.label}: A {name} {need}, so it cannot be run on prompts. {_OTHERWISE}")
        self._keywords = sampling.keywords(self._accepted, name)
        self.step = 0  # of the sample that is being made
        self.timesteps: list[float | None] = []  # of its finished steps

    def load(self, dtype: torch.dtype, room: Room, trust_remote_code: bool) -> None:
        """Encode all the prompts, and free the text encoders. Anything that cannot run is refused here."""
        source = self.source
        source.fetch(source.side_files.values())
        with self._refusing():
            self._pipeline = self._assembled(dtype, room, trust_remote_code)
        self._pipeline.set_progress_bar_config(disable=True)
        self._encodings = Encodings(self._pipeline, source.label, dtype)

        def stop(*_: Any) -> None:
            raise Interrupted

        with self._encodings.noting(), ExitStack() as stack:
            for denoiser in self.denoisers.values():
                stack.enter_context(denoiser.model.register_forward_pre_hook(stop))
            for sample in range(len(self.prompts)):
                with suppress(Interrupted):
                    self.make(sample, "latent")

    def _assembled(self, dtype: torch.dtype, room: Room, trust_remote_code: bool) -> Any:
        models = {folder: denoiser.model for folder, denoiser in self.denoisers.items()}
        # diffusers wants to be told that a component such as SD3's third encoder was left out on purpose.
        wanted = inspect.signature(self._kind.__init__).parameters
        models |= {folder: None for folder, entry in self._index.items() if entry == [None, None] and folder in wanted}
        options: dict[str, Any] = {"dtype": {"default": dtype}, "trust_remote_code": trust_remote_code}
        for component in self.source.components:
            if component.folder in models:
                continue
            # In float32 the largest encoders would take 100 GB.
            is_narrow = component.folder.startswith(TEXT_ENCODER) and hasattr(self._kind, "encode_prompt")
            own_type = options["dtype"][component.folder] = _stored_type(component) if is_narrow else dtype
            if component.layout or any(weight is not weight.unedited for weight in component.weights.values()):
                models[component.folder] = load_component(component, own_type)
            elif kind := _model_class(self._index[component.folder]):
                models[component.folder] = _complete_model(kind, self.source, component, own_type)
            elif variant := _variant(component):
                options["variant"] = variant
        pipeline = self._kind.from_pretrained(**hub_arguments(self.source), **options, **models)
        for folder, model in pipeline.components.items():
            if isinstance(model, nn.Module) and folder not in self.denoisers:
                model.to(room.device)
        return pipeline

    def make(self, sample: int, output_type: str) -> Any:
        """The first of the pipeline's outputs. Two pipelines start the same sample from the same noise."""
        seed = self._sampling.seed_of(sample)
        offered = {"generator": torch.Generator().manual_seed(seed), "output_type": output_type, "return_dict": False}
        keywords = self._keywords | {name: value for name, value in offered.items() if name in self._accepted}
        self.step, self.timesteps = 0, []
        self._encodings.start(sample)
        with ExitStack() as stack, self._refusing(), torch.no_grad(), torch.random.fork_rng():
            torch.manual_seed(seed)  # for what takes no generator
            if "callback_on_step_end" in self._accepted:
                keywords["callback_on_step_end"] = lambda _, __, timestep, given: self._end_step(timestep) or given
            elif "callback" in self._accepted:
                keywords["callback"] = lambda _, timestep, __: self._end_step(timestep)
            else:
                for denoiser in self.denoisers.values():
                    stack.enter_context(denoiser.model.register_forward_hook(lambda *_: self._end_step(None)))
            return self._pipeline(prompt=self.prompts[sample], **keywords)[0]

    def _end_step(self, timestep: Any) -> Any:
        self.step += 1
        self.timesteps.append(None if timestep is None else float(torch.as_tensor(timestep).max()))

    def never_ran(self, folder: str) -> InvalidValueError:
        return InvalidValueError(
            f"{self.source.label}: None of the {self.step} steps ran its {folder}. "
            f"Give more {self._sampling.flag('steps')}."
        )

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            with _quietly():
                yield
        except (NarrowcastError, Interrupted):
            raise
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise InvalidValueError(
                f"{self.source.label}: Running it ran out of memory. Give a smaller {self._sampling.flag('size')}."
            ) from error
        except Exception as error:  # a pipeline's code may raise anything
            cause = first_line(error)
            flags = " and ".join(self._sampling.given_flags)
            raise InvalidValueError(
                f"{self.source.label}: This pipeline cannot be run on prompts ({type(error).__name__}: {cause}). "
                + (f"Check {flags}. {_OTHERWISE}" if flags else _OTHERWISE)
            ) from error


def _other_need(parameters: Mapping[str, inspect.Parameter]) -> str | None:
    if "prompt" not in parameters:
        return "takes no prompt"
    for name, parameter in parameters.items():
        is_required = parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if is_required and name not in ("self", "prompt"):
            return f"also needs its '{name}'"
    return None


def _model_class(entry: Any) -> Any:
    """None for a class of the pipeline's own, which only diffusers can find."""
    library, name = entry
    return getattr(_LIBRARIES.get(library), str(name), None)


def _complete_model(kind: Any, source: Source, component: Component, dtype: torch.dtype) -> Any:
    """Loaded by the pipeline, a model would get random values for the weights that it lacks."""
    folder = source.local_folder() / component.folder
    model, report = kind.from_pretrained(folder, dtype=dtype, variant=_variant(component), output_loading_info=True)
    if missing := report["missing_keys"]:
        raise InvalidValueError(
            f"{component.files.label}: {kind.__name__} needs {min(missing)}, but it is not in the files. "
            "Download it again."
        )
    return model


def _variant(component: Component) -> str | None:
    found = _VARIANT.fullmatch(component.files.weight_files[0])
    return found[1] if found else None


def _stored_type(component: Component) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[component.dtype].name)
    return dtype


@contextmanager
def _quietly() -> Iterator[None]:
    """Without the libraries' own progress bars, which would cross ours and ignore --quiet."""
    logs = [library.utils.logging for library in _LIBRARIES.values()]
    with ExitStack() as stack:
        for log in logs:
            if log.is_progress_bar_enabled():
                log.disable_progress_bar()
                stack.callback(log.enable_progress_bar)
        yield
