"""The files of a run folder."""

import hashlib
import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import pydantic
import safetensors.torch
import torch
from torch import nn

from gigatrain.config.files import dump_config, portable_name, relative, validate
from gigatrain.config.schema import Model
from gigatrain.data.reading import Preprocessing
from gigatrain.errors import Error
from gigatrain.models.build import build
from gigatrain.runs.setup import Setup
from gigatrain.text import read_text, replacing, write_csv, write_text

FORMAT = 1
CARD, WEIGHTS = Path("model", "model.json"), Path("model", "model.safetensors")


class Card(pydantic.BaseModel):
    """model.json: all that is needed, besides the weights, to use a model."""

    format: int
    gigatrain: str  # the version that wrote it
    task: Literal["classification"]
    classes: list[str]
    model: Model
    library: str | None
    preprocessing: Preprocessing
    epoch: int


def check_unused(run: Path) -> None:
    """A run that stopped before its first epoch ended has left nothing worth keeping."""
    if run.is_file():
        raise Error(f"{run} is a file. Set output to a folder.")
    found = {path.name for path in run.glob("*")}
    if found and found != {"config.yaml", "splits.csv"}:
        what = "a trained model" if (run / WEIGHTS).exists() else "other files"
        raise Error(
            f"{run} already holds {what}. Choose another folder, as in output={run}-2, or delete it."
        )


def begin(setup: Setup) -> None:
    run = setup.config.output
    write_text(run / "config.yaml", dump_config(setup.config, run))
    rows = (
        {"image": relative(c.image, run), "label": c.label, "patient": c.patient, "split": c.split}
        for c in setup.cases
    )
    write_csv(run / "splits.csv", rows)
    if setup.config.model.is_factory:
        trust(setup.config.model)


def save_model(setup: Setup, epoch: int) -> None:
    run, model = setup.config.output, setup.config.model
    card = Card(
        format=FORMAT,
        gigatrain=version("gigatrain"),
        task=setup.config.task,
        classes=setup.task.classes,
        model=model.model_copy(update={"name": portable_name(model, run), "pretrained": False}),
        library=setup.library,
        preprocessing=setup.preprocessing,
        epoch=epoch,
    )
    # Copies, since safetensors refuses tensors that share memory, as tied weights do.
    state = {k: v.detach().cpu().contiguous().clone() for k, v in setup.module.state_dict().items()}
    with replacing(run / WEIGHTS) as partial:
        partial.write_bytes(safetensors.torch.save(state))
    write_text(run / CARD, card.model_dump_json(indent=2, exclude={"model": {"pretrained"}}) + "\n")


def read_card(run: Path) -> Card:
    path = run / CARD
    if not path.is_file():
        raise Error(f"{run} is not a trained run: it has no {CARD}. Give a folder that fit wrote.")
    try:
        given: Any = json.loads(read_text(path))
        newer = given["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise Error(f"{path} is damaged. Copy the run folder again.") from None
    if newer:
        raise Error(
            f"{path} was written by gigatrain {given.get('gigatrain')}. Upgrade to open it."
        )
    return validate(Card, given, str(path), run.absolute())


def read_network(run: Path, trust_code: bool) -> tuple[Card, nn.Module]:
    """The run's network, without its weights."""
    card = read_card(run)
    if not trust_code:
        check_trusted(run, card.model)
    channels, detector = card.preprocessing.channels, card.preprocessing.background
    background = detector and detector.constant
    with torch.random.fork_rng([]):  # the first weights are thrown away
        built = build(card.model, channels, len(card.classes), background, False, card.library)
    return card, built.module


def load_state(run: Path, module: nn.Module) -> None:
    try:
        state = safetensors.torch.load_file(run / WEIGHTS)
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(
            f"{run / WEIGHTS} cannot be read: {error}. Copy the run folder again."
        ) from None
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()[:200]
        raise Error(
            f"{run / WEIGHTS} does not fit the network: {cause} Restore the code it was trained with."
        ) from None


def fingerprint(run: Path) -> str:
    with (run / WEIGHTS).open("rb") as weights:
        return hashlib.file_digest(weights, "sha256").hexdigest()


def _trust_mark(model: Model) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    call = json.dumps([model.name, model.model_dump(mode="json")["args"]], sort_keys=True)
    return cache / "gigatrain" / "trusted" / hashlib.sha256(call.encode()).hexdigest()


def trust(model: Model) -> None:
    """Note that this user has chosen to run this factory, so that loading need not ask."""
    try:
        _trust_mark(model).parent.mkdir(parents=True, exist_ok=True)
        _trust_mark(model).touch()
    except OSError:
        pass  # a read-only home: loading will ask


def check_trusted(run: Path, model: Model) -> None:
    if model.is_factory and not _trust_mark(model).exists():
        raise Error(
            f"{run} needs to run the Python code {model.name}, which you have not trained with "
            "on this machine. If you trust it, pass --trust-code (trust_code=True in Python)."
        )


def only_run(parent: Path = Path("runs")) -> Path:
    found = sorted(path.parents[1] for path in parent.glob(f"*/{CARD}"))
    if len(found) == 1:
        return found[0]
    if not found:
        raise Error(
            f"There is no trained run under {parent}/. Name one with --model, or run fit first."
        )
    raise Error(
        "There are several runs. Choose one:" + "".join(f"\n  --model {run}" for run in found)
    )
