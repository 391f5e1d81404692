"""`predict`: adds a row to predictions.csv, and writes the results, for each image."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from gigatrain.data.cases import Case, ImageFiles
from gigatrain.data.inputs import SOURCES
from gigatrain.distributed.garbage import short_collections
from gigatrain.distributed.job import Job, Mailbox
from gigatrain.distributed.progress import Progress
from gigatrain.distributed.stopping import stoppable
from gigatrain.errors import Error
from gigatrain.infer import groups, predictions, provenance
from gigatrain.infer.ensemble import load_model
from gigatrain.infer.flags import MaskFlags
from gigatrain.infer.model import Model, prediction_memory
from gigatrain.infer.predictions import Entry, Predictions, Row
from gigatrain.infer.stages import Pending, Stages, case_digest
from gigatrain.store.run import Run
from gigatrain.tasks.pooled.task import Pooled
from gigatrain.text import printable, relative

log = logging.getLogger("gigatrain")

# The whole table is written each time, so the pauses grow with it.
_SAVE_EVERY, _SAVING_SHARE = 10, 0.02  # seconds at least, and the share of the time at most


@dataclass
class Options:
    memory: str | None = None
    host_memory: str | None = None
    table_only: bool = False
    trust_code: bool = False
    masks: MaskFlags = field(default_factory=MaskFlags)


def predict(
    runs: Sequence[Run], cases: Sequence[Case], output: Path, options: Options, job: Job
) -> int:
    """Predict the cases that are not done yet. Returns how many images failed."""
    model = load_model(runs, options.trust_code)
    _check(model, cases, options, job)
    if job.leads and len(model.runs) == 1 and isinstance(model.task, Pooled):
        _explain_thresholds(model.task.thresholds())
    if options.table_only:  # a slide is only there to be drawn on
        cases = [replace(c, images=tuple(replace(f, slide=None) for f in c.images)) for c in cases]
    session = model.session(job, prediction_memory(options.memory, options.host_memory))
    mailbox, folder = Mailbox(job), None
    members: groups.Members = {}
    with ExitStack() as stack:

        def plan() -> tuple[list[Pending], list[float], set[str]]:
            nonlocal folder, members
            digests = provenance.weights_digest(runs), provenance.model_digest(runs)
            folder = stack.enter_context(predictions.opened(output, *digests))
            keys = runs[0].config().data.score_by if any(case.group for case in cases) else ()
            cells = ((f, zip(keys or (), c.group, strict=False)) for c in cases for f in c.images)
            members = groups.begin(folder, {_name(f, output): dict(pairs) for f, pairs in cells})
            pending, missing = _pending(folder, model, cases, options.table_only)
            return pending, [provenance.cost_of(one.case) for one in pending], missing

        pending, costs, missing = job.world.from_first(plan)
        total = sum(len(case.images) for case in cases)
        if done := total - sum(len(one.entries) for one in pending):
            log.info("%d of %d images are done already", done, total)
        progress = stack.enter_context(Progress(sum(costs), job.leads))
        recorder = _Recorder(folder, mailbox, progress, missing)
        kept = "a row for each finished image"
        stack.enter_context(stoppable(job, None, recorder.record_and_halt, kept))
        stack.enter_context(job.finishing(lambda: recorder.record(save=True)))
        stack.enter_context(short_collections())

        def on_end(finished: Pending) -> None:
            for entry in finished.entries:
                mailbox.post(asdict(entry))
            recorder.record()

        session.on_tile = progress.on_tile
        Stages(model, session, output, job, on_end).run(pending, costs, progress)
        recorder.record(save=True)
        if folder and isinstance(model.task, Pooled):
            groups.write(folder, members, model.task)
    return recorder.failures


def _explain_thresholds(thresholds: dict[str, float]) -> None:
    """Say why the predicted class may not be the more probable one."""
    if tuned := [
        f"'{name}' above {value:.3g}" for name, value in thresholds.items() if value != 0.5
    ]:
        log.info("The validation cases chose these thresholds: %s", ", ".join(tuned))


def _check(model: Model, cases: Sequence[Case], options: Options, job: Job) -> None:
    """Apply the flags. Raises before any work if they or the cases do not suit the model."""
    if options.table_only and not model.predictor.has_values:
        task = model.runs[0].card.task
        raise Error(f"A {task} has no values for the table. Leave out --table-only.")
    if options.table_only and options.masks.probabilities:
        raise Error("--probabilities writes files, and --table-only none. Leave out one of them.")
    model.options = options.masks.for_model(model)
    for case in cases:
        model.check(case)
    if model.task.pools_bags and job.leads and not all(case.bag for case in cases):
        log.warning(
            "The model was trained on bags, but each image without one is predicted alone. To pool "
            "them, give a table with the columns of data.bag."
        )


def _name(files: ImageFiles, output: Path) -> str:
    """The image's cell in the column `image`."""
    return printable(relative(files.paths[0].absolute(), output.absolute()))


def _pending(
    folder: Predictions, model: Model, cases: Sequence[Case], table_only: bool
) -> tuple[list[Pending], set[str]]:
    """The cases to predict; and the images that have a result but are gone."""
    pending, missing, output = [], set(), folder.output
    has_pixels = SOURCES[model.preprocessing.source].has_pixels

    def gets_files(files: ImageFiles) -> bool:
        return not table_only and bool(has_pixels or files.slide)

    def finished(files: ImageFiles) -> Entry | None:
        entry = folder.entries.get(_name(files, output))
        if not entry or not entry.source or entry.model != folder.model:
            return None
        complete = not gets_files(files) or folder.has_files(entry)
        unchanged = complete and provenance.is_unchanged(entry.source, files, model.options)
        return entry if unchanged else None

    def new_entry(case: Case, files: ImageFiles) -> Entry:
        image, path = _name(files, output), files.paths[0]
        # If the image is gone, its earlier result is kept, unless others have a part in that.
        before = folder.rows.get(image, {})
        if (
            not (case.bag or before.get("bag"))
            and before.get("status") == "ok"
            and not path.exists()
        ):
            missing.add(image)
        row = {"id": folder.id_for(image, path, files.name), "image": image}
        row |= {"bag": bags[image]} if model.task.pools_bags else {}
        return Entry(row | {"status": "ok", "prediction": ""}, folder.model)

    bags = {_name(f, output): printable(";".join(c.bag)) for c in cases for f in c.images}
    folder.withdraw_changed_bags(bags)
    for case in cases:
        done = list(filter(None, map(finished, case.images)))
        digest = case_digest(case, done)
        if len(done) == len(case.images) and all(entry.case == digest for entry in done):
            for entry in done:
                folder.restore_row(entry.row["image"])
        else:
            entries = [new_entry(case, files) for files in case.images]
            pending.append(Pending(case, entries, any(map(gets_files, case.images))))
    return pending, missing


class _Recorder:
    """Puts finished results into the folder, which only the first rank has."""

    def __init__(
        self, folder: Predictions | None, mailbox: Mailbox, progress: Progress, missing: set[str]
    ) -> None:
        self._folder, self._mailbox, self._progress = folder, mailbox, progress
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
        for entry in (Entry(**fields) for fields in self._mailbox.collect()):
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
        values = "  ".join(
            f"{k} {v if v.isdecimal() else format(float(v), '.6g')}"
            for k, v in list(row.items())[list(row).index("prediction") + 1 :]
        )
        name = Path(row["image"]).name
        self._progress.write(f"{name}: {row['prediction'] or 'done'}  {values}".strip())
