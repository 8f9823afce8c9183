"""What a finding calls its tensor."""

from collections.abc import Iterable

from narrowcast.checkpoint.source import Component
from narrowcast.findings import Finding


def prefixed(component: Component, findings: Iterable[Finding]) -> list[Finding]:
    """Tensors get their names in the pipeline, as `open_checkpoint` has them; a path is whole already."""

    def is_path(subject: str) -> bool:
        return subject == component.files.label or "/" in subject

    return [f if is_path(f.tensor) else f._replace(tensor=component.prefix + f.tensor) for f in findings]
