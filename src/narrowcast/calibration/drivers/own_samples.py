"""Text that a model writes for itself, from a fixed seed."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
import transformers

from narrowcast.calibration.drivers.language import StreamedModel
from narrowcast.calibration.drivers.openings import DOCUMENTS, REQUESTS
from narrowcast.calibration.drivers.tokenizer import Tokenizer
from narrowcast.calibration.pace import part_of
from narrowcast.errors import InvalidValueError, NarrowcastError, first_line
from narrowcast.execute.work import WorkStore
from narrowcast.formats.bits import ceil_div

FOR_CALIBRATION, FOR_EVALUATION = 0, 1  # seeds, so that no model is scored on what it was fitted to
_LENGTH, _MOST_ROWS = 256, 64
_CACHE_BYTES, _HELD_BYTES = 1 << 30, 1 << 30  # of keys and values, and of a model that is read only once
_CHAT_SHARE = 0.25
_LEAST_ODDS = 1e-4  # against the likeliest token's


def write_samples(
    model: StreamedModel,
    tokenizer: Tokenizer,
    shape: tuple[int, int],
    seed: int,
    store: WorkStore,
    advance: Callable[[float], None],
) -> torch.Tensor:
    """Windows of tokens, each of one or more samples in a row."""
    is_remote = any(entry.file.is_remote for entry in (model.head.entries if model.head else ()))
    if is_remote and sum(map(model.bytes_of, model.blocks)) > _HELD_BYTES:
        raise InvalidValueError(
            f"{model.label}: To write its own samples it would be fetched once for each token. "
            "Give a file of text, or a copy of the model on this disk."
        )
    length = min(shape[1], _LENGTH)
    count = ceil_div(shape[0] * shape[1], length)
    rows, batches = min(count, _rows_at_once(model, length)), []
    total = ceil_div(count, rows)
    for number in range(total):
        if (saved := store.get(f"samples-{number}")) is None:
            writer = _Writer(tokenizer, rows, length, np.random.default_rng([seed, number]))
            writer.advance = part_of(advance, number, total)
            saved = {"ids": _generate(model, writer, length).cpu().numpy()}
            store.put(f"samples-{number}", saved)
        batches.append(torch.from_numpy(saved["ids"]))
    return torch.cat(batches).flatten()[: shape[0] * shape[1]].view(shape)


def _rows_at_once(model: StreamedModel, length: int) -> int:
    """By its shapes alone, so that the samples do not depend on the machine's memory."""
    width = max((min(linear.weight.shape) for linear in model.linears.values()), default=1)
    if (heads := model.size("num_attention_heads")) and (shared := model.size("num_key_value_heads")):
        width = max(1, width * shared // heads)
    return max(1, min(_MOST_ROWS, _CACHE_BYTES // (4 * width * len(model.blocks) * length)))


def _generate(model: StreamedModel, writer: "_Writer", length: int) -> torch.Tensor:
    first = torch.tensor([[queue.popleft()] for queue in writer.queues], device=model.device)
    model.load_ends(head=True)
    # The writer decides what ends a text.
    model.model.generation_config = transformers.GenerationConfig()  # type: ignore[no-untyped-call]
    settings = {"max_new_tokens": length - 1, "do_sample": False, "use_cache": True, "disable_compile": True}
    try:
        with torch.no_grad(), ExitStack() as stack:
            for block in model.blocks if sum(map(model.bytes_of, model.blocks)) <= _HELD_BYTES else ():
                stack.enter_context(model.loaded(block))
            mask = torch.ones_like(first)
            ids: torch.Tensor = model.model.generate(first, attention_mask=mask, logits_processor=[writer], **settings)
    except (NarrowcastError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # model code may raise anything
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InvalidValueError(
            f"{model.label}: It cannot write its own samples ({cause}). Give a file of text."
        ) from error
    model.drop_tables()
    return ids


class _Writer:
    """Picks each row's next token: of its opening while that lasts, and then by the model's odds.

    All rows advance together, so none is padded. Where a text ends, another opening follows.
    """

    def __init__(self, tokenizer: Tokenizer, rows: int, length: int, random: np.random.Generator) -> None:
        self._tokenizer, self._length, self._random = tokenizer, length, random
        self._documents = deque(random.permutation(len(DOCUMENTS)))
        self.queues = [self._opening() for _ in range(rows)]
        self.advance: Callable[[float], None] = lambda _: None

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        known = scores[:, : self._tokenizer.size]
        odds = (known - known.amax(dim=1, keepdim=True)).exp_()
        sums = torch.threshold_(odds, _LEAST_ODDS, 0).cumsum_(dim=1)
        if not sums[:, -1].isfinite().all():
            raise InvalidValueError("The model's predictions are NaN. Run 'narrowcast check' on it.")
        draws = torch.from_numpy(1 - self._random.random((len(ids), 1), np.float32)).to(sums.device)
        tokens = torch.searchsorted(sums, draws * sums[:, -1:])[:, 0].tolist()
        for row, queue in enumerate(self.queues):
            if queue:
                tokens[row] = queue.popleft()
            elif tokens[row] in self._tokenizer.special_ids.last:
                queue.extend(self._opening())
        self.advance(ids.shape[1] / self._length)
        return torch.zeros_like(scores).scatter_(1, torch.tensor(tokens, device=scores.device)[:, None], 1)

    def _opening(self) -> deque[int]:
        tokenizer, random = self._tokenizer, self._random
        if tokenizer.has_template and random.random() < _CHAT_SHARE:
            ids = tokenizer.request(self._filled(REQUESTS[random.integers(len(REQUESTS))]))
        else:
            self._documents.rotate()
            text = self._filled(DOCUMENTS[self._documents[0]])
            ids = tokenizer.encode(text, special=True) if tokenizer.loads else []
            if not (text and tokenizer.loads) or not ids:
                ids.append(int(random.integers(tokenizer.size)))
        # A template may put pages of instructions first.
        return deque(ids[-max(1, self._length // 2) :])

    def _filled(self, text: str) -> str:
        words = self._tokenizer.words
        while "{}" in text:
            text = text.replace("{}", words[self._random.integers(len(words))], 1)
        return text
