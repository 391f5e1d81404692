"""`export`: which files a run gives, and the description beside them."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from gigatrain.commands.export.encoder import write_encoder
from gigatrain.commands.export.interface import Interface, Plain, with_lora_merged
from gigatrain.commands.export.program import Written, explained, write_program
from gigatrain.errors import Error
from gigatrain.models.aggregator import Aggregated
from gigatrain.models.tuning import backbones_in
from gigatrain.store.outputs import OutputFolder
from gigatrain.store.run import Run
from gigatrain.tasks.dense.task import Dense
from gigatrain.tasks.network import Network
from gigatrain.text import unwritable

log = logging.getLogger("gigatrain")

MODEL, WITHOUT_COORDS, CARD = "model.pt2", "model_without_coords.pt2", "model.json"
ENCODER = "encoder"
_TRIAL_VECTORS = 20


def export(path: Path, output: Path, trust_code: bool) -> None:
    """Write all that can be exported. Raises afterwards if the model itself is not among it."""
    run, folder = Run.at(path), OutputFolder(output, "export")
    network = run.network(trust_code)
    folder.check_free(MODEL, CARD)
    merged, card, failure = with_lora_merged(network.module), _card(run, network), None
    try:
        with folder.exclusive(), tempfile.TemporaryDirectory(prefix=".", dir=output) as name:
            staging = Path(name)
            file = MODEL
            try:
                for file, interface in _interfaces(run, network):
                    card[file] = _program(write_program(merged, interface, staging / file))
            except Error as error:
                (staging / file).unlink(missing_ok=True)
                failure = f"{file} cannot be made from {run}: {error}."
            if _has_own_encoder(run, network):
                try:
                    card[ENCODER] = write_encoder(merged, network, staging / ENCODER)
                except Error as error:
                    log.info("There is no %s/, since %s.", ENCODER, error)
            if parts := [part for part in (MODEL, WITHOUT_COORDS, ENCODER) if part in card]:
                text = json.dumps(card, indent=2, ensure_ascii=False) + "\n"
                (staging / CARD).write_text(text, encoding="utf-8")
                _publish(staging, [*parts, CARD], folder)
                print(f"Wrote {', '.join(parts)} and {CARD} to {output}")
                print("Each was loaded again, and gives the run's outputs.")
    except OSError as error:
        raise unwritable(output, error) from None
    for sentence in card["notes"] if MODEL in card else ():
        print(sentence)
    if failure:
        raise Error(
            f"{failure} Write that step with tensor operators, or use the run with gigatrain.load."
        )


def _interfaces(run: Run, network: Network) -> Iterator[tuple[str, Interface]]:
    """Each program's file and arguments.

    A run does not know whether its feature files had coordinates. So an aggregator that gives
    another result without them gets a second program.
    """
    interface = Interface(network, run.task.outputs)
    is_aggregated = isinstance(network.module, Aggregated)
    interface = replace(interface, has_batches=interface.has_pixels and not is_aggregated)
    if interface.has_pixels or not is_aggregated:
        yield MODEL, interface
        return
    placed = replace(interface, has_coords=True)
    vectors, coords, *rest = placed.example(1, (_TRIAL_VECTORS,))
    without = None
    with torch.no_grad(), suppress(Error), explained():  # it may need coordinates
        without = Plain(network.module, interface)(vectors, *rest)
    with torch.no_grad(), explained():
        with_coords = Plain(network.module, placed)(vectors, coords, *rest)
    uses_coords = without is None or not without.equal(with_coords)
    yield MODEL, placed if uses_coords else interface
    if uses_coords and without is not None:
        yield WITHOUT_COORDS, interface


def _has_own_encoder(run: Run, network: Network) -> bool:
    """Whether the run has a backbone with weights of its own, and not only published ones."""
    inside = {p for part in backbones_in(network.module) for p in part.parameters()}
    stored = set(run.stored_weights())
    is_own = any(p in inside and key in stored for key, p in network.module.named_parameters())
    if inside and not is_own:
        log.info("There is no %s/, since the backbone is the published one, unchanged.", ENCODER)
    return is_own


def _publish(staging: Path, parts: list[str], folder: OutputFolder) -> None:
    """Replace an earlier export, so that none of its files stays beside this one's."""
    names = [
        file.relative_to(staging).as_posix()
        for part in parts
        for file in (sorted((staging / part).iterdir()) if part == ENCODER else [staging / part])
    ]
    folder.check_free(*names)
    earlier = (f"{ENCODER}/{file.name}" for file in (folder.path / ENCODER).glob("*"))
    folder.remove([CARD, MODEL, WITHOUT_COORDS, *earlier])
    with suppress(OSError):  # it is absent, or has files of the user's
        (folder.path / ENCODER).rmdir()
    for name in names:
        folder.move_in(name, staging / name)


def _program(written: Written) -> dict[str, Any]:
    return {
        "arguments": written.interface.shapes(),
        "smallest": written.smallest,
        "checked_to": float(f"{written.error:.1e}"),
    }


def _card(run: Run, network: Network) -> dict[str, Any]:
    card = run.card
    return {
        "gigatrain": version("gigatrain"),
        "torch": str(torch.__version__),
        "task": card.task,
        "classes": card.classes,
        "targets": card.targets,
        "preprocessing": network.preprocessing.model_dump(mode="json"),
        "notes": list(_notes(run, network)),
    }


def _notes(run: Run, network: Network) -> Iterator[str]:
    """What `predict` does that the program does not."""
    read, task = network.preprocessing, run.task
    if read.source == "pixels":
        yield "It runs whole, without tiles. Scale an image by 'intensity', and normalise it."
    if read.millimetres or read.scale:
        yield "Resample images first, by the spacing in mm or the scale under 'preprocessing'."
    if read.plans:
        yield "predict first turns, crops and resamples images as nnU-Net does, by 'plans'."
    if read.background:
        colour = "white" if read.background.constant else "black"
        painted = "each patch without enough tissue" if read.patches else "the background"
        yield f"predict also paints {painted} {colour}. Do that to get the same result."
    if read.without_markers:
        yield "predict also removes markers and labels beside the breast."
    if read.side:
        yield f"predict also mirrors each breast to the {read.side}."
    if isinstance(task, Dense) and task.windows:
        size = "×".join(map(str, task.windows))
        yield f"predict averages windows of {size}. A whole image gives another result."
    if task.pools_bags:
        yield "The run pools bags of images. The export takes one image, or one case's vectors."
