"""What the judges of diffusion models measure with."""

import contextlib
import logging

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def four_bit_floats(packed):
    return _E2M1[torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()]


def distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp(1e-30))


@contextlib.contextmanager
def failing_on_warnings(*loggers, but=()):
    """These loaders only log a tensor that they miss or have no place for. `but` has words of harmless notices."""
    logged = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: logged.append(record.getMessage())
    for logger in map(logging.getLogger, loggers):
        logger.setLevel(logging.WARNING)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in map(logging.getLogger, loggers):
            logger.removeHandler(handler)
    logged = [message for message in logged if not any(words in message for words in but)]
    assert not logged, f"it logs: {logged[0][:200]}"
