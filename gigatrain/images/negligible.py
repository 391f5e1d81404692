"""What may be left out of an image, such as specks or nearly empty patches."""

import numpy as np


def negligible(amounts: np.ndarray, small: np.ndarray, share: float) -> np.ndarray:
    """The mask of the `small` items that can go, the least first, within a `share` of the sum.

    So where most items are small, as the cells of a smear are, they stay. Equal items go or stay
    together, which makes the result independent of their order.
    """
    ordered = np.sort(amounts[small])
    too_much = ordered[np.cumsum(ordered, dtype=float) > share * amounts.sum(dtype=float)]
    return small & (amounts < too_much[0]) if len(too_much) else small
