"""Small patch encoders, and models built on them."""

from contextlib import contextmanager

import pytest
import torch
from timm.models import SwinTransformer, VisionTransformer
from torch import nn

import gigatrain
from gigatrain.engine.capture.patches.encoder import Encoder
from gigatrain.models.classifier import Classifier
from tests.support.exact import Fn, liven

SIZE, WIDTH = 16, 16


def encoder(name, **options):
    shared = {"img_size": SIZE, "num_classes": 0} | options
    if name == "vit":
        return VisionTransformer(patch_size=4, embed_dim=WIDTH, depth=2, num_heads=2, **shared)
    stages = {"depths": (2, 1), "num_heads": (1, 2), "window_size": 4, "drop_path_rate": 0}
    return SwinTransformer(patch_size=2, embed_dim=WIDTH // 2, **stages | shared)


def pooled(network):
    return Classifier(gigatrain.Patchwise(network, SIZE), WIDTH, 2, "attention", heads=2)


def slide_model(name, lora=False, **options):
    network = encoder(name, **options)
    if lora:
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["qkv", "fc1"]), network)
    return liven(pooled(network))


@contextmanager
def batches_of_encoders():
    """Yields a list that gets the size of each batch that a patch encoder runs on."""
    sizes, run = [], Encoder.run_batch

    def noting(self, patches, *others):
        sizes.append(len(patches))
        return run(self, patches, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Encoder, "run_batch", noting)
        yield sizes


def noisy(m, x):
    tokens = m.linear(x.flatten(2)).transpose(0, 1)  # the batch is the second dimension
    tokens = tokens + torch.randn_like(tokens) + torch.rand(tokens.shape)
    return m.attention(tokens, tokens, tokens, need_weights=False)[0].mean(0)


DRAWING = {
    "vit": lambda: encoder("vit", drop_path_rate=0.5, proj_drop_rate=0.2, attn_drop_rate=0.2),
    "swin": lambda: encoder("swin", drop_path_rate=0.5, proj_drop_rate=0.2, attn_drop_rate=0.2),
    "noise": lambda: Fn(
        noisy, linear=nn.Linear(SIZE**2, WIDTH), attention=nn.MultiheadAttention(WIDTH, 2, 0.2)
    ),
}
