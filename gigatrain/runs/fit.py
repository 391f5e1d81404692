"""The training loop."""

import logging
import math
import random
import time
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from gigatrain.config.schema import Config
from gigatrain.data.augment import augmented
from gigatrain.data.cases import Case
from gigatrain.engine.devices import default_device
from gigatrain.engine.rehearsal import buffers_restored
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.models.build import set_training
from gigatrain.runs import folder
from gigatrain.runs.progress import Progress
from gigatrain.runs.setup import (
    Setup,
    autocast,
    autocast_dtype,
    blamed_on,
    foresee,
    set_up,
    streamed,
)
from gigatrain.text import write_csv
from gigatrain.units import format_bytes, format_shape

log = logging.getLogger("gigatrain")

_TRAINING_WORK = 4  # forward, recomputation and backward, in forward passes


def fit(config: Config) -> list[dict[str, float]]:
    """Train, keep the best epoch in the run folder, and return the metrics of each."""
    folder.check_unused(config.output)
    trainer = _Trainer(set_up(config))
    trainer.rehearse()
    folder.begin(trainer.setup)
    return trainer.run()


class _Trainer:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.config, self.device = setup, setup.config, default_device()
        self.module = setup.module.to(self.device)
        self.net = streamed(self.module, self.config.memory, training=True)
        self.dtype = autocast_dtype(self.config.train.precision, self.device.type)
        self.training, self.validation = setup.of_split("train"), setup.of_split("val")
        self.parameters = [p for p in self.module.parameters() if p.requires_grad]
        if not self.parameters:
            raise Error(f"{self.config.model.name} has no weights to train. Unfreeze some.")
        lr = self.config.train.lr or (1e-4 if self.config.model.pretrained else 1e-3)
        self.optimizer = torch.optim.AdamW(self.parameters, lr, fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)

    def rehearse(self) -> None:
        """Plan the extreme cases, so that what cannot work fails now, and say what will happen."""
        setup = self.setup
        with autocast(self.device, self.dtype):
            self.module.eval()
            with torch.no_grad():
                for case in dict.fromkeys(setup.by_size("val")[:1] + setup.by_size("val")[-1:]):
                    foresee(setup, self.net, case)
            set_training(self.module, self.config.model)
            smallest, *_, largest = setup.by_size("train")
            forecast = foresee(setup, self.net, largest)
            foresee(setup, self.net, smallest)
        for split, cases in (("Training", self.training), ("Validation", self.validation)):
            counts = Counter(case.label for case in cases)
            classes = ", ".join(f"{counts[name]} '{name}'" for name in setup.task.classes)
            log.info("%s images: %s", split, classes)
        if not self.validation:
            log.warning("No patient can be spared for validation, so the last epoch is kept.")
        for image in map(setup.image, setup.pyramids):
            if setup.preprocessing.warn_of_scale(image):
                break
        if detector := setup.preprocessing.background:
            kept = sum(map(setup.work, setup.pyramids)) / sum(map(setup.pixels, setup.pyramids))
            log.info(
                "Background (%s) is skipped; %.0f%% of the pixels are kept",
                detector.kind,
                100 * kept,
            )
        size, how = format_shape(setup.image(largest).shape[1:]), "so it runs whole"
        if plan := forecast.plan:
            tiles = sum(sweep.tiles for sweep in plan.sweeps)
            how = (
                f"and takes {format_bytes(plan.device_bytes + self.net._reserved)} in {tiles} tiles"
            )
        need = format_bytes(forecast.untiled.total + self.net._reserved)
        log.info("The largest (%s) needs %s untiled, %s, on %s", size, need, how, self.device)

    def run(self) -> list[dict[str, float]]:
        setup, epochs = self.setup, self.config.train.epochs
        work = _TRAINING_WORK * sum(map(setup.work, self.training))
        work += sum(map(setup.work, self.validation))
        history: list[dict[str, float]] = []
        with Progress(epochs * work) as progress:
            self.net._on_tile = progress.on_tile
            for epoch in range(1, epochs + 1):
                start = time.monotonic()
                row = {"epoch": epoch, "train_loss": self._train(epoch, progress)}
                history.append(row | self._validate(epoch, progress))
                if best(history) is history[-1]:
                    folder.save_model(setup, epoch)
                rows = [{k: "" if math.isnan(v) else v for k, v in row.items()} for row in history]
                write_csv(self.config.output / "metrics.csv", rows)
                progress.write(f"{describe(history[-1])}  ({time.monotonic() - start:.0f} s)")
        return history

    def _forward(self, case: Case, image: Image) -> tuple[Tensor, Tensor]:
        with blamed_on(case.image), autocast(self.device, self.dtype):
            logits = self.setup.task.logits(self.net(self.setup.normalized(image)))
        loss = self.setup.task.loss(logits, case)
        if not torch.isfinite(logits).all():
            raise Error(
                f"{case.image}: the model's output is not finite. Lower train.lr, or set "
                "train.precision to fp32. The best epoch so far is kept."
            )
        return logits, loss

    def _train(self, epoch: int, progress: Progress) -> float:
        settings, cases = self.config.train, self.training
        set_training(self.module, self.config.model)
        order = np.random.default_rng([settings.seed, epoch]).permutation(len(cases)).tolist()
        losses: list[float] = []
        for first in range(0, len(order), settings.images_per_step):
            group = order[first : first + settings.images_per_step]
            for number in group:
                case = cases[number]
                label = f"epoch {epoch}/{settings.epochs}, image {len(losses) + 1}/{len(cases)}"
                progress.start(label, _TRAINING_WORK * self.setup.work(case))
                losses.append(self._accumulate(epoch, number, 1 / len(group)))
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return float(np.mean(losses))

    def _accumulate(self, epoch: int, number: int, weight: float) -> float:
        """Add one image's gradients, all or none of them, and return its loss."""
        case, seed = self.training[number], self.config.train.seed
        image = self.setup.image(case)
        if self.config.data.augment:
            image = augmented(image, seed, epoch, number)
        while True:
            _seed_all(seed, epoch, number)
            with blamed_on(case.image):
                try:
                    with buffers_restored(self.module):
                        loss = self._forward(case, image)[1]
                        scaled = self.scaler.scale(loss * weight)
                        found = torch.autograd.grad(scaled, self.parameters, allow_unused=True)
                    break
                except RuntimeError as error:  # plain PyTorch's backward cannot be split
                    if not self.net._learn_from(error):
                        raise
            loss = scaled = None  # type: ignore[assignment]  # they hold the failed graph
        for parameter, gradient in zip(self.parameters, found, strict=True):
            if gradient is not None:
                before = parameter.grad
                parameter.grad = (torch.zeros_like(parameter) if before is None else before).add_(
                    gradient
                )
        return loss.item()

    @torch.no_grad()
    def _validate(self, epoch: int, progress: Progress) -> dict[str, float]:
        cases, results = self.validation, []
        if not cases:
            return dict.fromkeys(("val_loss", "val_auc", "val_accuracy"), math.nan)
        self.module.eval()
        for number, case in enumerate(cases, start=1):
            label = f"epoch {epoch}/{self.config.train.epochs}, validating {number}/{len(cases)}"
            progress.start(label, self.setup.work(case))
            results.append(self._forward(case, self.setup.image(case)))
        logits, losses = zip(*results, strict=True)
        metrics = {"loss": torch.stack(losses).mean().item()} | self.setup.task.metrics(
            cases, logits
        )
        return {f"val_{name}": value for name, value in metrics.items()}


def _seed_all(*key: int) -> None:
    """A model's own random draws depend on the case, not on what ran before it."""
    seed = int(np.random.SeedSequence([*key, 1]).generate_state(1)[0])
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def best(history: list[dict[str, float]]) -> dict[str, float]:
    """The highest validation AUC; among equals the lowest validation loss, then the latest."""
    return max(history, key=lambda r: (*np.nan_to_num([r["val_auc"], -r["val_loss"]]), r["epoch"]))


def describe(row: dict[str, float]) -> str:
    figures = (f"{k} {v:.4f}" for k, v in row.items() if k != "epoch" and not math.isnan(v))
    return "  ".join((f"epoch {row['epoch']}", *figures))
