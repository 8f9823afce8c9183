"""Where a checkpoint is meant to run, and what speaks against it there."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from narrowcast.containers.gguf import ARCHITECTURE_KEY, NO_VOCABULARY, TOKENIZER_KEY
from narrowcast.errors import InvalidValueError, parse_choice
from narrowcast.findings import WARNING, Finding
from narrowcast.models.gguf.verified import all_verified
from narrowcast.runtimes.hardware import capability_of
from narrowcast.runtimes.judge import RUNTIMES, assess, check_gpu, runtime_names
from narrowcast.runtimes.loadable import Loadable
from narrowcast.runtimes.parallel import check_ranks
from narrowcast.runtimes.skip_lists import check_skips


class Serving(NamedTuple):
    runtime: str | None = None
    ranks: int | None = None
    gpu: int | None = None  # its compute capability

    @staticmethod
    def of(runtime: str | None, tp: int | None, gpu: str | None) -> "Serving":
        """From what a user wrote."""
        if tp is not None and (type(tp) is not int or tp < 1):
            raise InvalidValueError(f"Cannot split a model among {tp!r} ranks. Give --tp a whole number, 1 or more.")
        name = None if runtime is None else parse_choice("runtime", runtime, runtime_names())
        return Serving(name, tp, capability_of(gpu))

    def as_it_matters(self, of_fusing: Finding) -> Finding:
        """A runtime that merges no layers loads them however they differ."""
        is_harmless = self.runtime in RUNTIMES and not RUNTIMES[self.runtime].fuses
        return of_fusing._replace(severity=WARNING) if is_harmless else of_fusing

    def findings(self, subject: Loadable) -> Iterator[Finding]:
        subject = replace(subject, gpu=self.gpu)
        if self.runtime:
            yield from assess(subject, self.runtime)
        else:
            yield from check_skips(subject, None)
            yield from check_gpu(subject)
        if self.runtime == "llama.cpp":
            yield from _lacks_tokenizer(subject)
        yield from check_ranks(subject, self.ranks or 1)


def _lacks_tokenizer(subject: Loadable) -> Iterator[Finding]:
    """Only of language models that llama.cpp has run: a projector, for one, has no tokenizer."""
    if not any(row.architecture == subject.metadata.get(ARCHITECTURE_KEY) for row in all_verified()):
        return
    if TOKENIZER_KEY not in subject.metadata:
        cause = f"It has no {TOKENIZER_KEY}, without which llama.cpp does not load it."
        yield Finding.of("missing-tokenizer", subject.label, cause)
    elif str(subject.metadata[TOKENIZER_KEY]) in NO_VOCABULARY:
        cause = "It has no tokenizer, so llama.cpp can be given token ids but no text."
        yield Finding.of("missing-tokenizer", subject.label, cause, WARNING)


ANYWHERE = Serving()
