"""The largest tile size allowed after an out-of-memory error."""

import logging
import math

from gigatrain.units import format_bytes

log = logging.getLogger("gigatrain")

_BACK_OFF = 0.75


class TileSizeLimit:
    """The limit on a tile's bytes, which holds for all later calls of a module."""

    bytes = math.inf  # the largest estimate for a tile that is still believed to fit
    largest_tried = 0.0

    def lower(self, failed: float, what: str) -> None:
        # At most by half, so that bad luck with one small tile does not ruin the whole run.
        least = min(self.bytes, self.largest_tried) / 2
        self.bytes = min(self.bytes, max(_BACK_OFF * failed, least))
        log.warning(
            "%s ran out of memory, or cuDNN had no algorithm for it, at an estimated %s. Going on "
            "with tiles of at most %s; the result does not change.",
            what,
            format_bytes(failed),
            format_bytes(self.bytes),
        )
