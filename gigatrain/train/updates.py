"""From each team's gradients to one step of the optimizer, the same on every rank."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.models.tuning import backbone_of, backbones_in
from gigatrain.store.checkpoint import LAST, TrainingState, put_weights, stored_state
from gigatrain.train.muon import Muon
from gigatrain.train.step import Step


class Updater:
    def __init__(self, step: Step, job: Job) -> None:
        self.objective, self.settings, self.job = step.module, step.study.spec.train, job
        self._unstored, settings, model = (
            step.network.unstored,
            self.settings,
            step.study.spec.model,
        )
        self.parameters = [p for p in self.objective.parameters() if p.requires_grad]
        if not self.parameters:
            raise Error(f"{model.name} has no weights to train. Unfreeze some.")
        if settings.backbone_lr:
            backbone_of(step.network.module, model, "train.backbone_lr")
        groups = self._groups()
        self._peak_rates = [group["lr"] for group in groups]
        betas = settings.beta1, 0.999
        make: Any = {
            "sgd": partial(torch.optim.SGD, momentum=0.9),
            "adamw": partial(torch.optim.AdamW, betas=betas, fused=True),
            "muon": partial(Muon, betas=betas),
        }[settings.optimizer]
        self.optimizer = make(groups, settings.lr, weight_decay=settings.weight_decay)
        half = step.session.dtype == torch.float16  # which needs loss scaling
        self.scaler = torch.amp.GradScaler(job.device.type, enabled=half)
        self.scaler.scale(torch.zeros((), device=job.device))  # initialises it on idle teams too
        self.snapshot()

    def _groups(self) -> list[dict[str, Any]]:
        """The parameter groups: two if the backbone has its own rate.

        Checkpoints need this order.
        """
        rate = self.settings.backbone_lr
        inside = {p for part in backbones_in(self.objective) for p in part.parameters() if rate}
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters if p not in inside], "lr": self.settings.lr},
            {"params": [p for p in self.parameters if p in inside], "lr": rate},
        ]
        return [group for group in groups if group["params"]]

    def snapshot(self) -> None:
        """Note the state between two steps. During a step, buffers change and weights do not."""
        self._buffers = {buffer: buffer.clone() for buffer in self.objective.buffers()}
        state = stored_state(self.objective, self._unstored).items()
        self._network_state = {key: self._buffers.get(value, value) for key, value in state}

    def state(self) -> TrainingState:
        """The state as it was after the last step."""
        optimizer = self.optimizer.state_dict()["state"]
        return TrainingState(self._network_state, optimizer, self.scaler.state_dict())

    def load_state(self, state: TrainingState, run: Path) -> None:
        # A frozen parameter that the checkpoint holds was changed by model.start_from.
        parameters = self.objective.named_parameters()
        self._unstored.difference_update([p for key, p in parameters if key in state.network])
        put_weights(self.objective, state.network, run / LAST, self._unstored)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state.optimizer})
        if state.scaler:
            self.scaler.load_state_dict(state.scaler)
        self.snapshot()

    def gradients(self, loss: Tensor) -> dict[nn.Parameter, Tensor | None]:
        """The loss's gradients. `.grad` is untouched, so a failed backward pass can be retried."""
        trained = [p for p in self.parameters if p.requires_grad]
        gradients = torch.autograd.grad(self.scaler.scale(loss), trained, allow_unused=True)
        return dict(zip(trained, gradients, strict=True))

    def add(self, gradients: dict[nn.Parameter, Tensor | None]) -> None:
        present = [gradient for gradient in gradients.values() if gradient is not None]
        # In float16 the scaler expects some to overflow, and skips those steps.
        if (
            not self.scaler.is_enabled()
            and not nn.utils.get_total_norm(present, math.inf).isfinite()
        ):
            raise Error(
                "the gradient is not finite. Lower train.lr, or set train.precision to fp32. "
                "The last checkpoint is kept."
            )
        for parameter, gradient in gradients.items():
            if gradient is not None:
                before = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = before.add_(gradient)

    def step(self, factor: float, batches: int) -> None:
        """Take an optimizer step at `factor` times the peak learning rate."""
        if self.job.teams > 1:
            self._combine(min(batches, self.job.teams))
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * factor
        if self.settings.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self.settings.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.snapshot()

    @torch.no_grad()
    def _combine(self, busy_teams: int) -> None:
        """Add up the teams' gradients, and average what they did to running statistics."""
        world, copies = self.job.world, self.job.team.size
        buffers = list(zip(self.objective.buffers(), self._buffers.values(), strict=True))
        mine = [p.grad is not None for p in self.parameters], [not a.equal(b) for a, b in buffers]
        reached, changed = map(_anywhere, zip(*world.gather(mine), strict=True))
        for parameter in (p for p, wanted in zip(self.parameters, reached, strict=True) if wanted):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            world.add_up(parameter.grad)
            parameter.grad.div_(copies)
        for buffer, before in (
            pair for pair, wanted in zip(buffers, changed, strict=True) if wanted
        ):
            world.add_up(change := buffer.double() - before.double())
            mean = before.double() + change / (copies * busy_teams)
            buffer.copy_(mean if buffer.is_floating_point() else mean.round())


def _anywhere(flags: Sequence[list[bool]]) -> list[bool]:
    return list(map(any, zip(*flags, strict=True)))
