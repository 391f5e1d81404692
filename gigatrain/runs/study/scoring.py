"""Runs batches through a streamed objective, and returns their losses and records."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.data.cases import Case
from gigatrain.data.covariates import encode
from gigatrain.data.samples import Batch
from gigatrain.engine.backend.devices import scratch_folder
from gigatrain.engine.execute.progress import OnTile
from gigatrain.engine.precision import autocast
from gigatrain.engine.runner import Runner
from gigatrain.errors import Error
from gigatrain.images.storage.arrays import OnDisk
from gigatrain.models.bags import BagMember, case_logits
from gigatrain.runs.failures import errors_naming
from gigatrain.runs.processes.job import Job
from gigatrain.runs.processes.progress import Progress
from gigatrain.runs.study.bags import summaries
from gigatrain.runs.study.study import Study, computed_pixels


@dataclass
class Scorer:
    study: Study
    runner: Runner
    job: Job
    dtype: torch.dtype | None  # for autocast
    on_tile: OnTile | None = None
    _streamed: dict[type, Runner] = field(default_factory=dict, init=False)

    @property
    def runners(self) -> list[Runner]:
        """All that make its calls."""
        return [self.runner]

    def stream(self, module: nn.Module) -> Callable[..., Any]:
        """Run a wrapper of the network as `predict` does, within the budget of this run."""
        ledger = self.runner.ledger
        if not (runner := self._streamed.get(type(module))):
            runner = Runner(module, ledger.limits, self.job.team, self.runner.reserved)
            runner.ledger.budgets, self._streamed[type(module)] = ledger.budgets, runner
        sink = partial(OnDisk, folder=scratch_folder(None)) if self.study.task.per_pixel else None

        def call(*images: Any, number: int = 0, passes: int = 0) -> Any:
            """Progress is reported after each of an image's `passes`."""
            with autocast(self.job.device, self.dtype):
                result = runner.run(images, sink=sink)
            if passes and self.on_tile:
                self.on_tile(number + 1, passes, (number + 1) / passes)
            return result

        return call

    def prepared(self, batch: Batch) -> tuple[Runner, list[Any]]:
        """The runner for a batch, and its arguments."""
        return self.runner, self.study.arguments(batch)

    def upcoming(self, following: Batch | None) -> Sequence[Any]:
        """The images to read ahead."""
        return self.study.arguments(following.parts[0]) if following else ()

    def plan(self, batch: Batch) -> None:
        """Decide how the batch would be run. The planner remembers it."""
        self.runner.decide(*self.study.arguments(batch))

    def forward(self, batch: Batch, following: Batch | None) -> tuple[Tensor, Tensor]:
        """Losses and records, a row for each case. The `following` batch is read meanwhile."""
        study, upcoming = self.study, self.upcoming(following)
        with errors_naming(batch.name):
            if isinstance(member := self.runner.module, BagMember):
                output = self._bag_logits(member, batch, upcoming)
            elif study.task.validates_in_windows and not member.training:
                output = study.task.validate_in_windows(member, self.stream, study.arguments(batch))
            else:
                output = self._run(batch, upcoming, self.on_tile)
            losses, records = study.task.loss(output, batch.cases)
        if not (losses.isfinite().all() and records.isfinite().all()):
            raise Error(
                f"{batch.name}: the model's output is not finite. Lower train.lr, or set "
                "train.precision to fp32. The best epoch so far is kept."
            )
        return losses, records

    def _run(self, batch: Batch, upcoming: Sequence[Any], on_tile: OnTile | None) -> Any:
        with autocast(self.job.device, self.dtype):
            runner, arguments = self.prepared(batch)
            return runner.run(arguments, on_tile=on_tile, upcoming=upcoming)

    def _bag_logits(self, member: BagMember, batch: Batch, upcoming: Sequence[Any]) -> Tensor:
        (case,), parts, training = batch.cases, batch.parts, torch.is_grad_enabled()
        # Progress counts the tiles of one call, so that of a bag moves when the bag is done.
        on_tile = self.on_tile if len(parts) == 1 else None

        def summarise(number: int) -> Tensor:
            runs_again = training and not torch.is_grad_enabled()
            following = (*parts[1:], parts[0] if runs_again else None)[number]
            ahead = self.upcoming(following) if following else upcoming
            return self._run(parts[number], ahead, on_tile)[1]

        rows = summaries(member, summarise, len(parts))
        return case_logits(member, rows, encode(self.study.task.used_covariates, case.covariates))

    def pixels(self, cases: Sequence[Case]) -> list[float]:
        samples = map(self.study.sample, cases)
        return [sum(computed_pixels(one.image) for one in sample.sources) for sample in samples]

    def first(self, cases: Sequence[Case]) -> Batch | None:
        """The batch with which this team will start to `score` the cases."""
        mine = self.job.share(self.pixels(cases))[0]
        return self.study.whole(cases[mine[0]]) if mine else None

    @torch.no_grad()
    def score(
        self, cases: Sequence[Case], progress: Progress, label: str, then: Batch | None = None
    ) -> tuple[list[float], list[np.ndarray]]:
        """The losses and records of all `cases`, each from one team. `then` is read ahead last."""
        self.runner.module.eval()
        sizes, whole = self.pixels(cases), self.study.whole
        after = dict(itertools.pairwise(self.job.share(sizes)[0]))

        def score_one(number: int) -> tuple[float, np.ndarray]:
            following = whole(cases[after[number]]) if number in after else then
            losses, records = self.forward(batch := whole(cases[number]), following)
            record = self.study.task.validation_record(batch.samples[0], records[0].cpu().numpy())
            return losses.item(), record

        found = self.job.each(
            sizes,
            score_one,
            lambda done, share: progress.start(f"{label} {done + 1}/{len(cases)}", share),
        )
        return [loss for loss, _ in found], [record for _, record in found]
