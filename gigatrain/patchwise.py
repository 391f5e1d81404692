"""A network of fixed input size, run on each patch of a large image."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gigatrain.errors import Error, UnsupportedModel


class Patchwise(nn.Module):
    """Runs `encoder` on each `size` × `size` patch alone, and returns a map of its features.

    It takes (N, C, H, W) and returns (N, D, ⌈H/size⌉, ⌈W/size⌉). The last row and column of
    patches are padded with zeros. Under `stream`, patches go through in batches that fit.

        model = nn.Sequential(Patchwise(vit, 224), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)

    If the encoder returns a map for each patch, such as a transformer's grid of tokens, the maps
    are laid side by side: (N, D, h·⌈H/size⌉, w·⌈W/size⌉). A convolution can then cross their seams.

    Args:
        encoder: any module from (n, C, size, size) to (n, D) or (n, D, h, w) that treats each of
            the n alone.
    """

    def __init__(self, encoder: nn.Module, size: int) -> None:
        super().__init__()
        if not isinstance(encoder, nn.Module):
            raise Error(f"Patchwise takes an nn.Module, not a {type(encoder).__name__}.")
        if not isinstance(size, int) or size < 1:
            raise Error(f"size={size!r} is not a patch size. Give a whole number of pixels.")
        self.encoder, self.size = encoder, size

    def extra_repr(self) -> str:
        return f"size={self.size}"

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4:
            raise Error(f"Patchwise takes a tensor (N, C, H, W), not one of {tuple(x.shape)}.")
        for name, part in self.encoder.named_modules():
            if isinstance(part, nn.modules.batchnorm._BatchNorm) and (
                part.training or part.running_mean is None
            ):
                raise UnsupportedModel(
                    f"Layer {name} ({type(part).__name__}) of the patch encoder normalises by the "
                    "statistics of its batch, so patches would depend on each other. Put it in "
                    "eval mode, with running statistics, or use GroupNorm."
                )
        return encode_patches(x, self.encoder, self.size)


def encode_patches(x: Tensor, encoder: nn.Module, size: int) -> Tensor:
    """Encode all patches in one overridable torch function, so the engine sees one operator."""
    if torch.overrides.has_torch_function((x,)):
        return torch.overrides.handle_torch_function(encode_patches, (x,), x, encoder, size)
    return encode_at_once(x, encoder, size)


def encode_at_once(x: Tensor, encoder: nn.Module, size: int) -> Tensor:
    patches = cut(x, size)
    features = encoded(encoder, patches.flatten(0, 2))
    vectors = features.flatten(1).unflatten(0, patches.shape[:3]).permute(0, 3, 1, 2)
    return side_by_side(vectors, features.shape[2:]) if features.ndim > 2 else vectors.contiguous()


def side_by_side(vectors: Tensor, grid: Sequence[int]) -> Tensor:
    """Lay out flattened maps, (N, D·h·w, rows, columns), as (N, D, h·rows, w·columns)."""
    maps = vectors.unflatten(1, (-1, *grid)).permute(0, 1, 4, 2, 5, 3)
    return maps.contiguous().flatten(4, 5).flatten(2, 3)


def cut(x: Tensor, size: int) -> Tensor:
    """Cut (N, C, H, W) into zero-padded patches of shape (N, rows, columns, C, size, size)."""
    rows, columns = ((n + size - 1) // size for n in x.shape[2:])
    below, right = rows * size - x.shape[2], columns * size - x.shape[3]
    x = F.pad(x, (0, right, 0, below)) if torch.compiler.is_exporting() or below or right else x
    return x.unflatten(3, (columns, size)).unflatten(2, (rows, size)).permute(0, 2, 4, 1, 3, 5)


def encoded(encoder: Callable[[Tensor], Tensor], patches: Tensor) -> Tensor:
    features = encoder(patches)
    if isinstance(features, Tensor) and features.ndim == 1 == patches.shape[0]:
        return features[None]  # the encoder ends in `squeeze()`
    if (
        not isinstance(features, Tensor)
        or features.ndim not in (2, 4)
        or features.shape[0] != patches.shape[0]
    ):
        returned = (
            tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        )
        raise Error(
            f"The patch encoder returns {returned} for patches of {tuple(patches.shape)}. It must "
            "return one tensor (n, D), or a map (n, D, h, w). Wrap it in a module that pools, "
            "picks the class token, or puts the tokens on their grid."
        )
    return features
