"""Train ordinary PyTorch CNNs on images too large for a GPU, exactly."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gigatrain.errors import Error, UnsupportedModel

if TYPE_CHECKING:
    from gigatrain.engine.stream import stream
    from gigatrain.images.image import Image
    from gigatrain.images.opening import open
    from gigatrain.infer.trained import load
    from gigatrain.patchwise import Patchwise

__all__ = ["Error", "Image", "Patchwise", "UnsupportedModel", "load", "open", "stream"]

# Imported on first use, so that the command line answers without loading torch.
_HOMES = {
    "Image": "gigatrain.images.image",
    "Patchwise": "gigatrain.patchwise",
    "load": "gigatrain.infer.trained",
    "open": "gigatrain.images.opening",
    "stream": "gigatrain.engine.stream",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gigatrain' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
