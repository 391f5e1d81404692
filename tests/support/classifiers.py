"""A model's settings with their defaults, and a classifier on a tiny vision transformer."""

from pathlib import Path

from gigatrain.config.files import make_config
from gigatrain.config.schema import Model
from gigatrain.models.build import NetworkRequirements, build
from tests.support.encoders import (
    VIT,
)

NEED = NetworkRequirements(channels=3, outputs=2)


def resolved(**settings):
    """The model of a config with these settings. A published one is pretrained by default."""
    given = {"task": "classification", "data": {"table": "."}, "output": ".", "model": settings}
    return make_config(given, "a test", Path.cwd()).model


def vit(**settings):
    args = VIT | settings.pop("args", {})
    model = Model(name="vit_tiny_patch16_224", args=args, pretrained=False, **settings)
    return build(model, NetworkRequirements(3, 2, background=1)).module, model
