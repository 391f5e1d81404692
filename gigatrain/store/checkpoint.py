"""All that training needs to resume, in one file that is replaced whole."""

import hashlib
import json
from collections.abc import Set
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor, nn

from gigatrain.errors import Error
from gigatrain.models.tracing import tensor_bytes
from gigatrain.text import replacing

FORMAT = 4  # of checkpoints and model cards
LAST = Path("checkpoints", "last.safetensors")
_CHECKSUM = "gigatrain_sha256"


class Shortening(NamedTuple):
    """The compression of the remaining schedule by `train.hours`. All fields are in epochs."""

    epochs: int  # the full length
    since: float  # the position at which this was decided
    scheduled: float  # where that lay in the full schedule
    end: float


@dataclass
class Position:
    """A run's progress. No random state is kept: each draw is seeded by epoch and case."""

    history: list[dict[str, float]] = field(default_factory=list)  # a row per finished epoch
    losses: list[float] = field(default_factory=list)  # of the images done in the current epoch
    budget: dict[str, int] = field(default_factory=dict)  # tiles, and so rounding, depend on it
    sampling: tuple[float, float] = (0, 0)  # the current epoch's sums; see `SamplingError`
    baseline: dict[str, float] = field(default_factory=dict)  # its validation metrics
    may_shorten: bool = False  # whether train.hours shortens the run, or else only stops it
    shortening: Shortening | None = None


class Checkpoint(NamedTuple):
    notes: dict[str, Any]  # the format, the run's decisions, the scaler's state and the position
    tensors: dict[str, Tensor]


class TrainingState(NamedTuple):
    """The state dicts of what is trained."""

    network: dict[str, Tensor]
    optimizer: dict[int, dict[str, Tensor]]  # by the parameter's number
    scaler: dict[str, Any]


def _checksum(tensors: dict[str, Tensor], notes: dict[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(notes, sort_keys=True).encode())
    for key, value in sorted(tensors.items()):
        digest.update(f"{key} {value.dtype} {list(value.shape)}".encode())
        digest.update(tensor_bytes(value))
    return digest.hexdigest()


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata. A checksum, if the file has one, is verified."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            notes = file.metadata() or {}
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise Error(f"{path} cannot be read: {error}. Copy the run folder again.") from None
    if (stored := notes.pop(_CHECKSUM, None)) and stored != _checksum(tensors, notes):
        raise Error(f"{path} is damaged: its checksum does not match. Copy the run folder again.")
    return tensors, notes


def write_tensors(path: Path, tensors: dict[str, Tensor], notes: dict[str, str] | None) -> None:
    # Copies, since safetensors refuses tensors that share memory, as tied weights do.
    copies = {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}
    notes = (notes or {}) | {_CHECKSUM: _checksum(copies, notes or {})}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(copies, notes))


def stored_state(module: nn.Module, unstored: Set[Tensor]) -> dict[str, Tensor]:
    """The module's state dict, without the parameters that pretrained files hold."""
    state = module.state_dict(keep_vars=True)
    return {key: value for key, value in state.items() if not unstored or value not in unstored}


def put_weights(
    module: nn.Module, state: dict[str, Tensor], path: Path, unstored: Set[Tensor] = frozenset()
) -> None:
    """Load `state` into the module. It must have every tensor but those of `unstored`."""
    parameters = module.named_parameters(remove_duplicate=False)
    try:
        module.load_state_dict({key: p for key, p in parameters if p in unstored} | state)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()[:200]
        raise Error(
            f"{path} does not fit the network: {cause} Restore the code as it was."
        ) from None


def save(run: Path, state: TrainingState, position: Position, decisions: dict[str, Any]) -> None:
    tensors = {f"network.{key}": value for key, value in state.network.items()}
    for number, values in state.optimizer.items():
        tensors |= {f"optimizer.{number}.{key}": value for key, value in values.items()}
    notes = {"format": FORMAT, **decisions, "scaler": state.scaler, **asdict(position)}
    write_tensors(run / LAST, tensors, {"gigatrain": json.dumps(notes)})


def read(run: Path) -> Checkpoint | None:
    path = run / LAST
    if not path.exists():
        return None
    tensors, texts = read_tensors(path)
    try:
        notes = json.loads(texts["gigatrain"])
    except (ValueError, KeyError) as error:
        raise Error(f"{path} cannot be read: {error}. Copy the run folder again.") from None
    if notes["format"] > FORMAT:
        raise Error(f"{path} was written by a later gigatrain. Upgrade to resume it.")
    return Checkpoint(notes, tensors)


def unpack(saved: Checkpoint) -> tuple[TrainingState, Position]:
    notes, tensors = saved
    network: dict[str, Tensor] = {}
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in tensors.items():
        part, _, name = key.partition(".")
        if part == "network":
            network[name] = value
        else:
            number, _, name = name.partition(".")
            state.setdefault(int(number), {})[name] = value
    position = Position(**{f.name: notes[f.name] for f in fields(Position) if f.name in notes})
    position.shortening = Shortening(*position.shortening) if position.shortening else None
    return TrainingState(network, state, notes["scaler"]), position
