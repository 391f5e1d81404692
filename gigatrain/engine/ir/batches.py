"""The batches in which a GPU runs small tiles, or the patches of an encoder.

cuDNN builds a plan for each batch size that it meets, so sizes are powers of two. With a largest
batch of 256, a tile of 600 patches runs as 256, 256, 64, 16 and 8.
"""

import numpy as np

from gigatrain.engine.backend.devices import MOST_ELEMENTS_ON_CUDA

_LARGEST = 256  # patches


def largest_batch(elements: float) -> int:
    """The largest batch of an encoder whose largest tensor has `elements` for each patch."""
    fitting = max(int(MOST_ELEMENTS_ON_CUDA / elements), 1)
    return min(1 << (fitting.bit_length() - 1), _LARGEST)


def batch_sizes(count: int, largest: int) -> list[int]:
    """The sizes of the batches for `count` tiles or patches, from the largest down."""
    full, rest = divmod(count, largest)
    powers = (2**bit for bit in reversed(range(rest.bit_length())))
    return [largest] * full + [size for size in powers if rest & size]


def most_batches(count: np.ndarray, largest: int) -> np.ndarray:
    """An upper bound on the batches of a tile of `count` patches, however many are blank."""
    return count // largest + np.floor(np.log2(np.minimum(count + 1, largest)))
