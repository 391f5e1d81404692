"""Prediction over files, into an output folder."""

import itertools
import json
import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gigatrain.config.files import relative
from gigatrain.errors import Error
from gigatrain.runs.inference import groups, results, staleness
from gigatrain.runs.inference.finding import Input, cases_in
from gigatrain.runs.inference.flags import MaskFlags
from gigatrain.runs.inference.model import LoadedModel
from gigatrain.runs.inference.results import Entry, Results, Row
from gigatrain.runs.inference.stages import InFlight, Pending, Stages
from gigatrain.runs.inference.staleness import Request
from gigatrain.runs.processes.garbage import short_collections
from gigatrain.runs.processes.job import Job, connect
from gigatrain.runs.processes.progress import Progress
from gigatrain.runs.processes.stopping import stoppable
from gigatrain.tasks.base.prediction import Inference
from gigatrain.text import printable

log = logging.getLogger("gigatrain")

# The whole table is written each time, so the pauses grow with it.
_SAVE_EVERY, _SAVING_SHARE = 10, 0.02  # seconds at least, and the share of the time at most


@dataclass
class Options:
    source_mpp: float | None = None
    source_spacing: tuple[float, ...] | float | None = None
    foreground: str | None = None  # a path, with {stem} for the image's name
    table_only: bool = False
    masks: MaskFlags = field(default_factory=MaskFlags)

    def request(self, given: Input, inference: Inference | None = None) -> Request:
        mask, spacing = given.foreground, self.source_spacing
        if self.foreground:
            mask = Path(self.foreground.replace("{stem}", given.path.stem))
        if not spacing and not self.source_mpp:
            spacing = given.source_spacing  # type: ignore[assignment]
        slide = None if self.table_only else given.slide
        return Request(
            given.path,
            self.source_mpp,
            spacing,
            mask,
            slide,
            given.channels,
            inference or Inference(),
        )

    def writes_files(self, model: LoadedModel, request: Request) -> bool:
        """Without its slide, a feature file has nothing to draw on."""
        of_features = model.card.preprocessing.of_features
        return not self.table_only and (request.slide is not None or not of_features)


class _WorkQueue:
    """Hands out the images to the teams as they come free, and collects their results."""

    def __init__(self, job: Job) -> None:
        self._job, self._numbers = job, itertools.count()
        self._store, self._read = connect() if job.teams > 1 else None, 0
        self._entries: list[Entry] = []

    def take(self) -> int:
        store = self._store
        return self._job.team.from_first(
            lambda: store.add("next", 1) - 1 if store else next(self._numbers)
        )

    def post(self, entry: Entry) -> None:
        if self._store is None:
            self._entries.append(entry)
        elif self._job.team.rank == 0:
            self._store.set(f"row{self._store.add('rows', 1)}", json.dumps(asdict(entry)))

    def new_entries(self) -> list[Entry]:
        entries, self._entries = self._entries, []
        while self._store and self._store.check([key := f"row{self._read + 1}"]):
            entries.append(Entry(**json.loads(self._store.get(key))))
            self._read += 1
        return entries


class _Recorder:
    """Puts finished results into the folder, which only the first rank has."""

    def __init__(
        self, folder: Results | None, queue: _WorkQueue, progress: Progress, missing: set[str]
    ) -> None:
        self._folder, self._queue, self._progress = folder, queue, progress
        self._lock = threading.RLock()  # the job may end from another thread
        self._next_save, self.failures = 0.0, 0
        self._missing = missing  # images whose earlier result is kept

    def record(self, save: bool = False) -> None:
        with self._lock:
            self._record(save)

    def record_and_halt(self) -> None:
        """Record what is finished, from any thread, and block all later results."""
        self._lock.acquire()
        self._record(save=True)

    def _record(self, save: bool) -> None:
        if self._folder is None:
            return
        for entry in self._queue.new_entries():
            if entry.row["status"] == "ok":
                entry = self._folder.commit(entry)
            elif entry.row["image"] not in self._missing:
                self._folder.fail(entry)
            self._announce(entry.row)
        if save or time.monotonic() > self._next_save:
            start = time.monotonic()
            self._folder.save()
            end = time.monotonic()
            self._next_save = end + max(_SAVE_EVERY, (end - start) / _SAVING_SHARE)

    def _announce(self, row: Row) -> None:
        if row["status"] != "ok":
            log.error("%s", row["status"].removeprefix("failed: "))
            self.failures += 1
            return
        figures = "  ".join(
            f"{k} {v if v.isdecimal() else format(float(v), '.6g')}"
            for k, v in list(row.items())[list(row).index("prediction") + 1 :]
        )
        name = Path(row["image"]).name
        self._progress.write(f"{name}: {row['prediction'] or 'done'}  {figures}".strip())


def predict_files(
    model: LoadedModel, inputs: Sequence[Input], output: Path, options: Options, job: Job
) -> int:
    """Add a row to predictions.csv and write the results of each input. Returns how many failed."""
    if options.table_only and not model.predictor.has_values:
        raise Error(f"A {model.card.task} has no values for the table. Leave out --table-only.")
    if options.table_only and options.masks.probabilities:
        raise Error("--probabilities writes files, and --table-only none. Leave out one of them.")
    model.predictor.options = options.masks.for_model(model)
    cases = cases_in(inputs)
    for together in cases:
        model.check_case(len(together), together[0].covariates)
    if model.task.pools_bags and job.leads and not all(given.bag for given in inputs):
        log.warning(
            "The model was trained on bags, but each image without one is predicted alone. To pool "
            "them, give a table with the columns of data.bag."
        )
    queue, model.team, folder = _WorkQueue(job), job.team, None
    version = job.world.from_first(lambda: staleness.model_digest(model))
    with ExitStack() as stack:

        def plan() -> tuple[list[list[Pending]], set[str]]:
            nonlocal folder
            names = staleness.result_names(model)
            folder = stack.enter_context(results.opened(output, model.fingerprint, version, names))
            groups.begin(output, {_name(given, output): given.group for given in inputs})
            return _pending(folder, model, cases, options)

        pending, missing = job.world.from_first(plan)
        if done := len(inputs) - sum(map(len, pending)):
            log.info("%d of %d images are done already", done, len(inputs))
        progress = stack.enter_context(Progress(len(pending), job.leads))
        recorder = _Recorder(folder, queue, progress, missing)
        kept = "a row for each finished image"
        stack.enter_context(stoppable(job, None, recorder.record_and_halt, kept))
        stack.enter_context(job.finishing(lambda: recorder.record(save=True)))
        stack.enter_context(short_collections())
        model.on_tile = progress.on_tile

        def take() -> InFlight | None:
            if (number := queue.take()) >= len(pending):
                return None
            rows = (image.names | {"status": "ok", "prediction": ""} for image in pending[number])
            return InFlight(number, pending[number], [Entry(row, version) for row in rows])

        def on_start(case: InFlight) -> None:
            label = "bag" if case.images[0].given.bag else "image"
            progress.start(f"{label} {case.number + 1}/{len(pending)}", job.teams)

        def on_end(case: InFlight) -> None:
            for entry in case.entries:
                queue.post(entry)
            recorder.record()

        Stages(model, output, job, on_start, on_end).run(take, len(pending))
        job.world.gather(None)
        recorder.record(save=True)
        if folder:
            groups.write(folder, model.predictor)
    return recorder.failures


def _name(given: Input, output: Path) -> str:
    """As the column `image` has it."""
    return printable(relative(given.path.absolute(), output.absolute()))


def _bag(given: Input) -> str:
    """As the column `bag` has it."""
    return printable(";".join(given.bag))


def _pending(
    folder: Results, model: LoadedModel, cases: Sequence[Sequence[Input]], options: Options
) -> tuple[list[list[Pending]], set[str]]:
    """The cases to predict; and the images that have a result but are gone."""
    pending, missing = [], set()
    model_time, optional = staleness.model_time(model), model.predictor.optional_files

    def finished(given: Input, image: str) -> Entry | None:
        request = options.request(given, model.predictor.options)
        if image in folder.rows and image not in folder.entries:
            settings = given.source_spacing, options.source_mpp, options.source_spacing
            stated = *settings, options.foreground
            staleness.adopt(folder, image, request, stated, model_time, optional)
        entry = folder.entries.get(image)
        entry = entry if entry and (entry.record or not given.group) else None
        files = options.writes_files(model, request)
        return entry if entry and staleness.is_done(folder, entry, request, files) else None

    def to_predict(given: Input, image: str) -> Pending:
        # If the image is gone, its earlier result is kept, unless others have a part in that.
        before = folder.rows.get(image, {})
        alone = not (given.bag or before.get("bag"))
        if alone and before.get("status") == "ok" and not given.path.exists():
            missing.add(image)
        files = options.writes_files(
            model, request := options.request(given, model.predictor.options)
        )
        named = given.path.with_name(f"{given.name}.nii") if given.name else given.path
        names = {"id": folder.id_for(image, named, files), "image": image}
        bag = {"bag": _bag(given)} if model.task.pools_bags else {}
        return Pending(given, request, names | bag, files)

    bags = {_name(given, folder.output): _bag(given) for case in cases for given in case}
    for image in staleness.left_behind(folder, bags):
        folder.mark_stale(image, "its bag has changed")
    for case in cases:
        images = [_name(given, folder.output) for given in case]
        done = list(filter(None, map(finished, case, images)))
        digest = staleness.case_digest(case, done)
        if len(done) == len(case) and all(entry.case == digest for entry in done):
            for image in images:
                folder.restore_row(image)
        else:
            pending.append(list(map(to_predict, case, images)))
    return pending, missing
