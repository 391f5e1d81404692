"""The losses of translation: between pairs, round a cycle, and from critics."""

import torch
from torch import Tensor, nn

from gigatrain.config.spec import TranslationSpec
from gigatrain.tasks import losses
from gigatrain.tasks.dense.outputs import dense_output


def _gan_loss(critic: nn.Module, real: Tensor, fake: Tensor, weight: float) -> Tensor:
    """The sum of the generator's and the critic's least-squares losses.

    Each has a gradient only for its own network, so one backward pass trains both.
    """
    frozen = {name: value.detach() for name, value in critic.named_parameters()}
    generator_loss = (torch.func.functional_call(critic, frozen, fake).float() - 1).square().mean()
    critic_errors = critic(real).float() - 1, critic(fake.detach()).float()
    return weight * (generator_loss + sum(error.square().mean() for error in critic_errors) / 2)


class _TranslationLoss(nn.Module):
    """The network with its loss. It returns that, and the `errors` of its output."""

    def __init__(self, module: nn.Module, settings: TranslationSpec, channels: int) -> None:
        super().__init__()
        self.module, self.channels, self.squared = module, channels, settings.loss == "mse"
        self.weight, self.identity = settings.adversarial, settings.identity
        self.critics = nn.ModuleList()
        self.loss: losses.Loss | None = None  # from train.loss

    def distance(self, a: Tensor, b: Tensor) -> Tensor:
        if self.loss is not None:
            return self.loss(a, b.to(a.dtype)).mean()
        return ((a - b).square() if self.squared else (a - b).abs()).mean()

    @staticmethod
    def errors(a: Tensor, b: Tensor) -> Tensor:
        """The mean absolute and squared error, as shares of the range from −1 to 1."""
        difference = (a.detach() - b) / 2
        return torch.stack([difference.abs().mean(), difference.square().mean()])

    def of_mean_output(self, fake: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.distance(fake, y), self.errors(fake, y)


class PairedLoss(_TranslationLoss):
    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        fake = dense_output(self.module(x), x, self.channels)
        loss = self.distance(fake, y)
        if self.training:
            for critic in self.critics:
                pairs = torch.cat([x, y], 1), torch.cat([x, fake], 1)
                loss = loss + _gan_loss(critic, *pairs, self.weight)
        return loss, self.errors(fake, y)


class CycleLoss(_TranslationLoss):
    """CycleGAN (Zhu et al., 2017), without the pool of earlier fakes."""

    reverse: nn.Module

    def forward(self, x: Tensor, y: Tensor | None = None) -> tuple[Tensor, Tensor]:
        def translate(image: Tensor) -> Tensor:
            return dense_output(self.module(image), image, self.channels)

        def translate_back(image: Tensor) -> Tensor:
            return dense_output(self.reverse(image), image, x.shape[1])

        cycled = translate_back(fake_y := translate(x))
        loss = self.distance(cycled, x)
        if y is not None:
            loss = loss + self.distance(translate(fake_x := translate_back(y)), y)
            for critic, real, fake in zip(self.critics, (x, y), (fake_x, fake_y), strict=False):
                loss = loss + _gan_loss(critic, real, fake, self.weight)
            if self.identity and x.shape[1] == y.shape[1]:
                identity_loss = self.distance(translate(y), y) + self.distance(translate_back(x), x)
                loss = loss + self.identity * identity_loss
        return loss, self.errors(cycled, x)
