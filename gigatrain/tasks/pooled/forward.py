"""The one route from a case's images to its logits, in training and in prediction."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gigatrain.data.cases import Case, ImageFiles
from gigatrain.data.covariates import encode
from gigatrain.data.samples import ScaledImage
from gigatrain.engine import Session, tensors_in
from gigatrain.errors import Error
from gigatrain.features.cache import FeatureCache
from gigatrain.images.image import Image
from gigatrain.models.aggregator import Aggregated
from gigatrain.models.classifier import Classifier
from gigatrain.tasks.network import Network
from gigatrain.tasks.pooled.aggregating import Aggregation
from gigatrain.tasks.pooled.frozen import FrozenBackbone, is_frozen
from gigatrain.tasks.pooled.joint import Joint

if TYPE_CHECKING:
    from gigatrain.tasks.pooled.task import Pooled


class Forward:
    """The forward pass: the engine summarises each image, and the summaries give the logits.

    A factory's own network is a black box, whose output is its summary and its logits.
    """

    def __init__(self, task: "Pooled", network: Network, caches_features: bool) -> None:
        self.task, self.module, self.preprocessing = task, network.module, network.preprocessing
        self.classifier = self.module if isinstance(self.module, Classifier) else None
        self.backbone: FrozenBackbone | None = None  # if images are to go through its vectors
        if is_frozen(network) and caches_features:
            self.backbone = FrozenBackbone(network, FeatureCache())
        self.of_vectors = self.classifier.without_backbone() if self.classifier else self.module
        self.joint: Joint | None = None
        if self.classifier and task.evidence:
            self.joint = Joint(self.classifier, task.evidence.channels)
        self.aggregation: Aggregation | None = None
        if isinstance(self.module, Aggregated):
            self.aggregation = Aggregation(self.module, self.joint)

    def pixels(self, image: ScaledImage) -> Image:
        return image.normalized(self.preprocessing.mean, self.preprocessing.std)

    def input(
        self, files: ImageFiles, image: ScaledImage, session: Session
    ) -> tuple[nn.Module, Image]:
        """The network that takes the image and what it takes: its vectors, or else its pixels."""
        pixels = self.pixels(image)
        if self.backbone:
            vectors = self.backbone.vectors(files, image.image, pixels, session)
            if vectors.count:  # or all is background, which the whole network handles cheaply
                return self.of_vectors, vectors
        return self.module, pixels

    @staticmethod
    def summarizer(module: nn.Module) -> Callable[..., Any]:
        return module.summarize if isinstance(module, Classifier) else module

    def summary(self, output: Any, batch: int = 1) -> Tensor:
        """The summaries (batch, K) in what `summarizer` returns."""
        tensors = tensors_in(output)
        self.check_output([tuple(tensor.shape) for tensor in tensors], batch)
        return tensors[0]

    def logits(self, module: nn.Module, summaries: Tensor, cases: Sequence[Case]) -> Tensor:
        """The logits (cases, outputs), from a summary for each of their images in turn.

        A single logit for two classes is the second one's.
        """
        if isinstance(module, Classifier):
            counts, vectors = [len(case.images) for case in cases], summaries[:, : module.width]
            if max(counts) > 1:
                vectors = torch.cat(list(map(module.merge, summaries.split(counts))))
            return self.from_pooled(module, vectors, cases)
        return self._completed(summaries)

    def from_pooled(self, module: Classifier, vectors: Tensor, cases: Sequence[Case]) -> Tensor:
        """The logits (cases, outputs), from a pooled vector for each case."""
        numbers = [encode(self.task.covariates, case.covariates) for case in cases]
        return self._completed(module.logits(vectors, torch.tensor(numbers, dtype=torch.float64)))

    def _completed(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.pad(logits, (self.task.outputs.channels - logits.shape[1], 0))

    def check_output(self, shapes: Sequence[tuple[int, ...]], batch: int) -> None:
        if self.classifier:
            return
        count, only = self.task.outputs.channels, self.task.only_target
        allowed = [(batch, count), (batch, 1 if only and only.takes_one_logit else count)]
        if not shapes or shapes[0] not in allowed:
            returned = f"the shape {shapes[0]}" if shapes else "no tensor"
            images = "one image" if batch == 1 else f"{batch} images"
            raise Error(
                f"The model returns {returned} for {images}. It must return logits of shape "
                f"({batch}, {count}); name num_classes among the factory's arguments to be "
                "given that number."
            )
