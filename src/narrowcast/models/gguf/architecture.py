"""What a row says: the names and edits of an architecture's tensors, its keys, and what llama.cpp takes for granted."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from narrowcast.models.gguf.edits import Edit
from narrowcast.models.gguf.settings import Count, Settings, checked, flattened
from narrowcast.models.projections import DOWN, GATE, UP

Config = dict[str, Any]


class Link(NamedTuple):
    """A weight, and the tensors that it becomes. Of several links to one tensor, reading takes the first."""

    ours: str
    theirs: tuple[str, ...]
    edits: tuple[Edit, ...] = ()  # in the order of writing. Only the last may give several tensors
    is_needed: bool = True  # in every block of every such model


def layer(ours: str, theirs: str, *edits: Edit, bias: bool = False) -> list[Link]:
    """A layer's weight, and its bias if llama.cpp takes one. Spaces part several names in `theirs`."""
    return [
        Link(ours + suffix, tuple(name + suffix for name in theirs.split()), edits, suffix == ".weight")
        for suffix in (".weight", ".bias")[: 1 + bias]
    ]


def layers(names: Mapping[str, str], *edits: Edit, bias: bool = False) -> list[Link]:
    return [link for ours, theirs in names.items() for link in layer(ours, theirs, *edits, bias=bias)]


def parameter(ours: str, theirs: str, *edits: Edit) -> Link:
    """By their whole names."""
    return Link(ours, tuple(theirs.split()), edits)


def optional(*links: Link) -> list[Link]:
    return [link._replace(is_needed=False) for link in links]


class Key(NamedTuple):
    """One value of the metadata, without the architecture's name before it. Of two with one name, the later counts."""

    name: str
    write: str | Callable[[Settings], Any]  # the setting that it is, or how it follows from them. None is not written
    kind: Any = Count  # its type, for msgspec
    is_needed: bool = True  # its setting must be given
    # The settings that it tells, given those of the keys before it. By default the one that it is, or none.
    read: Callable[[Any, Config], Config] | None = None


def maybe(name: str, setting: str, kind: Any = Count) -> Key:
    return Key(name, setting, kind, is_needed=False)


class Merge(NamedTuple):
    """A tensor that holds the rows of several."""

    name: str
    pieces: tuple[str, ...]
    shares: Callable[[Settings], Sequence[int]] = lambda _: (1, 1)  # in proportion to their rows
    written_for: str = ""  # it is written where a tensor of the source has this in its name, and otherwise only read


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str  # general.architecture
    kinds: tuple[str, ...]  # values of `model_type`. A file is read as the first
    model_class: str
    outside: Sequence[Link]
    block: Sequence[Link]
    keys: Sequence[Key]
    wrappers: tuple[str, ...] = ()  # values of `model_type` of the multimodal models that hold it
    when: Callable[[Settings], object] = lambda _: True  # where rows share a `model_type`

    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', for what a config leaves out
    spelling: Mapping[str, str] = field(default_factory=dict)  # what its configs call a setting, by our name for that
    # What llama.cpp computes whatever the file says: a value, or a function of the settings. Any other is refused.
    assumes: Mapping[str, Any] = field(default_factory=dict)
    cautions: Sequence[Callable[[Settings], str | None]] = ()  # of lesser departures, which are only warned of
    rebuilt: Mapping[str, Any] = field(default_factory=dict)  # what holds in a file unless a key says otherwise
    flags: Mapping[str, str] = field(default_factory=dict)  # settings that say whether blocks have a tensor
    heights: Mapping[str, str] = field(default_factory=dict)  # settings that are the number of rows of a tensor
    implied: Callable[[Collection[str], Settings], Config] = lambda *_: {}  # any others that its tensors' names tell

    scalings: tuple[str, ...] = ("linear", "yarn")  # the kinds of RoPE scaling that llama.cpp has for it
    scaled_rows: Callable[[Settings], int] = lambda s: s.rotary_dim  # of a head, that tensors of factors cover
    follows: tuple[str, ...] = ()  # RoPE's settings that llama.cpp follows here, though not in other models
    has_local_rope: bool = False  # its configs give RoPE's parameters for each type of layer

    prefix: str = "model."
    blocks: str = "layers"
    experts: tuple[str, ...] = ()  # what a block calls the module of its routed experts
    expert_names: tuple[str, str, str] = (GATE, UP, DOWN)
    only_stacks: bool = False  # transformers has no way to load its experts one by one
    merges: Sequence[Merge] = ()
    has_drafts: bool = False  # llama.cpp takes its draft (MTP) layers, as more blocks
    draft_names: Mapping[str, str] = field(default_factory=dict)  # their prefixes, and those within such a block
    left_out: str = "(?!)"  # a pattern for the tensors that llama.cpp has no use for

    def settings(self, config: Mapping[str, Any], subject: str) -> Settings:
        flat = flattened(config, subject)
        spelled = {ours: flat[own] for ours, own in self.spelling.items() if own in flat}
        return checked({**self.defaults, **flat, **spelled}, subject)
