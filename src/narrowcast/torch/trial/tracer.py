"""Runs torch's operators on hollow tensors: for their shapes and origins, and for values only where those are known."""

import functools
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from narrowcast.torch.trial.hollow import Geometry, Hollow, Memory, hollow_like

_FEW_VALUES = 1 << 12  # worth computing, whatever they are for
_MOST_BYTES = 1 << 28
_META = torch.device("meta")
_REPLACING = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_"}


class Operator(NamedTuple):
    written: tuple[int, str] | None  # the place and name of the argument that it changes
    is_view: bool
    reads_values: bool  # unlike `empty_like`
    counts: bool  # it makes a constant, not room to write into
    replaces: bool  # nothing is left of what it writes over
    asks: bool  # its result is a Python value


@functools.cache
def _operator(func: Any) -> Operator:
    schema = func._schema
    name = schema.name.removeprefix("aten::")
    aliased = [(place, argument) for place, argument in enumerate(schema.arguments) if argument.alias_info]
    written = next(((place, argument.name) for place, argument in aliased if argument.alias_info.is_write), None)
    return Operator(
        written,
        is_view=bool(aliased) and written is None,
        reads_values=not name.endswith("_like") and not name.startswith("new_"),
        counts=name in ("arange", "linspace"),
        replaces=name in _REPLACING or (written is not None and written[1] == "out"),
        asks=torch.Tag.data_dependent_output in func.tags,
    )


def _mapped(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        return tuple([_mapped(item, change) for item in value])
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    return value


class Tracer(TorchDispatchMode):
    """While it is active, this thread makes hollow tensors on the CPU, except for constants."""

    def __init__(self, on_values: Callable[[Set[str], torch.Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_values = on_values
        self._results: dict[Any, Any] = {}  # thousands of experts go through the same steps
        self.taken: set[str] = set()
        self.consulted: set[str] = set()  # their values went into Python, where they cannot be followed
        self.overwritten: set[str] = set()
        self.stuck_at: str | None = None  # kept here, since loaders swallow errors

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs: list[torch.Tensor] = []
        _mapped((args, kwargs), inputs.append)
        device = kwargs.get("device")
        if device == _META or (device is None and any(tensor.is_meta for tensor in inputs)):
            # The model as it is built, before it has weights.
            return func(*_mapped(args, _on_meta), **_mapped(kwargs, _on_meta))

        operator = _operator(func)
        read = [tensor for tensor in inputs if isinstance(tensor, Hollow)] if operator.reads_values else []
        if operator.reads_values and not read and (inputs or operator.counts) and all(map(_is_known, inputs)):
            # Constants stay ordinary, since a module that is imported meanwhile keeps them.
            return _really(func, args, kwargs)
        if func is torch.ops.aten.index.Tensor:
            args = args[0], _as_positions(args[1])
        origins: set[str] = set()
        target = self._target(operator, args, kwargs)
        is_reread = sum(tensor is target for tensor in read) > 1  # as in `mul(x, y, out=x)`
        for tensor in read:
            if (tensor is not target or is_reread) and not operator.is_view:
                origins |= tensor.memory.origins
            if len(tensor.memory.origins) == 1:
                self.taken |= tensor.memory.origins

        if operator.is_view:
            base = args[0] if isinstance(args[0], Hollow) else hollow_like(args[0], set())
            return self._from_shapes(func, args, kwargs, lambda geometry: Hollow(geometry, base.memory))
        if torch.Tag.inplace_view in func.tags:
            raise self._stuck(func)
        is_known = not operator.reads_values or all(map(_is_known, inputs))
        if operator.asks:
            return self._answer(func, args, kwargs, origins, is_known)
        if operator.written:
            return self._write(func, args, kwargs, target, origins, is_known)
        if is_known and torch.Tag.dynamic_output_shape in func.tags:
            return self._compute(func, args, kwargs, origins)

        result = self._from_shapes(func, args, kwargs, lambda geometry: _new(geometry, origins))
        outputs: list[Any] = []
        _mapped(result, outputs.append)
        if not is_known or any(output.memory.nbytes > _MOST_BYTES for output in outputs):
            return result
        if not read and len(outputs) == 1:  # made from nothing, and mostly never looked at
            outputs[0].memory.values = functools.partial(_really, func, args, kwargs)
            return result
        is_small = all(tensor.numel() <= _FEW_VALUES for tensor in (*inputs, *outputs))
        return self._compute(func, args, kwargs, origins) if origins or is_small else result

    @staticmethod
    def _target(operator: Operator, args: Any, kwargs: Any) -> Any:
        if operator.written is None:
            return None
        place, name = operator.written
        return args[place] if place < len(args) else kwargs[name]

    def _from_shapes(self, func: Any, args: Any, kwargs: Any, make: Callable[[Geometry], Any]) -> Any:
        # 1 and 1.0 are equal as keys, and give results of different types.
        described = _mapped((args, tuple(kwargs.items())), _geometry), tuple(map(type, args))
        key = func, torch.get_default_dtype(), described
        if key not in self._results:
            on_meta = _mapped(kwargs, _on_meta) | ({"device": _META} if "device" in kwargs else {})
            try:
                self._results[key] = _mapped(func(*_mapped(args, _on_meta), **on_meta), Geometry.of)
            except Exception as error:
                if isinstance(error, NotImplementedError) or torch.Tag.dynamic_output_shape in func.tags:
                    raise self._stuck(func) from error
                raise
        result = self._results[key]
        if isinstance(result, Geometry):
            return make(result)
        if isinstance(result, tuple):
            return [make(item) if isinstance(item, Geometry) else item for item in result]
        return result

    def _compute(self, func: Any, args: Any, kwargs: Any, origins: set[str]) -> Any:
        def wrap(tensor: torch.Tensor) -> Hollow:
            self._on_values(origins, tensor)
            return hollow_like(tensor, set(origins))

        return _mapped(_really(func, args, kwargs), wrap)

    def _write(self, func: Any, args: Any, kwargs: Any, target: Any, origins: set[str], is_known: bool) -> Any:
        if not isinstance(target, Hollow):
            if not is_known:
                raise self._stuck(func)
            self.consulted |= origins
            _really(func, args, kwargs)
            return target
        memory = target.memory
        if _operator(func).replaces and target.numel() * target.element_size() >= memory.nbytes:
            self.overwritten |= memory.origins - origins
            memory.origins = set()
        memory.origins |= origins
        if is_known and (memory.origins or target.numel() <= _FEW_VALUES):
            _really(func, args, kwargs)
            self._on_values(memory.origins, target.filled())
        else:
            self._from_shapes(func, args, kwargs, lambda _: None)
            memory.values = None
        return target

    def _answer(self, func: Any, args: Any, kwargs: Any, origins: set[str], is_known: bool) -> Any:
        if is_known:
            self.consulted |= origins
            return _really(func, args, kwargs)
        # Tied weights that are both stored are compared, and both kept if they differ. Initialisers check their draws.
        if func in (torch.ops.aten.equal.default, torch.ops.aten.allclose.default) or not origins:
            return False
        raise self._stuck(func)

    def _stuck(self, func: Any) -> Exception:
        self.stuck_at = self.stuck_at or str(func)
        return RuntimeError(f"{func} needs the values of a hollow tensor")


def _new(geometry: Geometry, origins: set[str]) -> Hollow:
    return Hollow(geometry, Memory(torch.Size(geometry.shape).numel() * geometry.dtype.itemsize, set(origins)))


def _as_positions(indices: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """What a mask selects has a shape that only its values show. Positions show it by their number."""
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool and not isinstance(index, Hollow):
            positions += index.nonzero(as_tuple=True)
        else:
            positions.append(index)
    return positions


def _geometry(tensor: torch.Tensor) -> Geometry:
    return tensor.geometry if isinstance(tensor, Hollow) else Geometry.of(tensor)


def _is_known(tensor: torch.Tensor) -> bool:
    return tensor.memory.values is not None if isinstance(tensor, Hollow) else not tensor.is_meta


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_meta else _geometry(tensor).on_meta()


def _really(func: Any, args: Any, kwargs: Any) -> Any:
    def filled(tensor: torch.Tensor) -> torch.Tensor:
        if not _operator(func).reads_values:
            return _on_meta(tensor)
        return tensor.filled() if isinstance(tensor, Hollow) else tensor

    # A quantizer may choose a GPU for itself.
    device = {"device": torch.device("cpu")} if "device" in kwargs or not _operator(func).reads_values else {}
    return func(*_mapped(args, filled), **(_mapped(kwargs, filled) | device))
