"""GPTQModel's planes, in which no code crosses from one word into the next."""

import numpy as np

from narrowcast.formats.bits import Array, pack_bits, unpack_bits


def joined_planes(stream: Array, bits: int) -> Array:
    """Bytes whose every 32 codes lie in planes of 4, 2 and 1 bits, as a plain bit stream. At 6 bits:

    | the low 4 bits of c0 ... c31, in 16 bytes | their high 2 bits, in 8 bytes |
    """
    runs = stream.reshape(len(stream), -1, 4 * bits)
    codes, done = np.zeros((*runs.shape[:2], 32), np.uint8), 0
    for width in (4, 2, 1):
        if bits & width:
            codes |= unpack_bits(runs[:, :, 4 * done : 4 * (done + width)], width, 32) << np.uint8(done)
            done += width
    return pack_bits(codes.reshape(len(stream), -1), bits)
