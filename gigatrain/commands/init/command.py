"""`init`: a config that names the data in a table or in a downloaded folder."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from gigatrain.commands.estimate.command import time_of_run
from gigatrain.commands.init.columns import guess_keys
from gigatrain.commands.init.config_text import chosen_values, config_text
from gigatrain.commands.init.folders import check_name, tabulate
from gigatrain.commands.init.names import listed
from gigatrain.config.conditions import POOLED_TASKS
from gigatrain.config.files import apply_override, make_config
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.text import relative, write_text
from gigatrain.train.opening import open_study


def init(
    source: Path, path: Path, features: Path | None = None, overrides: Sequence[str] = ()
) -> None:
    """Write a config to `path`, and for a folder its table beside it.

    Raises without writing the config if it is unclear what to learn, and after writing it if its
    study cannot be opened.
    """
    _check_paths(source, path, features)
    folder, shown = path.absolute().parent, shlex.quote(str(path))
    settings = _settings(source, path, features, overrides)
    config = make_config({"output": "."} | settings, str(path), folder)
    try:
        study = open_study(config, Job(device=torch.device("cpu")), exact_split=False)
    except Error as error:
        write_text(path, config_text(settings, {}))
        raise Error(
            f"{error}\nWrote {path} without the values that are chosen from the data, as that "
            f"cannot be opened yet. Fix the above, then run gigatrain check {shown}"
        ) from None
    write_text(path, config_text(settings, chosen_values(study, folder)))
    named = (f"{key}: {value}" for key, value in settings["data"].items() if isinstance(value, str))
    print(f"Wrote {path}, for {config.task} ({'; '.join(named)}).")
    print(time_of_run(path, study))
    print(f"Next: gigatrain check {shown}")


def _check_paths(source: Path, path: Path, features: Path | None) -> None:
    if path.exists():
        raise Error(f"{path} exists. Choose another name with --output.")
    if source.is_dir() and path.suffix.lower() == ".csv":
        raise Error(
            f"--output names the config, and {path} would be its table too. "
            f"Give --output {path.with_suffix('.yaml')}, which writes both."
        )
    if features and source.is_dir():
        raise Error(f"--features goes with a table of labels, and {source} is a folder.")
    if features and not features.is_dir():
        raise Error(f"--features: {features} is not a folder. Give the folder of .h5 or .pt files.")


def _settings(
    source: Path, path: Path, features: Path | None, overrides: Sequence[str]
) -> dict[str, Any]:
    """The content of the config: the keys that name the data, and those that the user gives."""
    settings: dict[str, Any] = {"task": None, "data": {}}
    for override in overrides:
        apply_override(settings, override)
    task, given, table = settings["task"], settings["data"], source
    if "table" in given:
        raise Error("Give the table as the first argument of init, and not as data.table.")
    if source.is_dir():
        wants_labels = task in POOLED_TASKS or "label" in given
        tabulated = tabulate(source, table := path.with_suffix(".csv"), wants_labels)
        if tabulated.mask_kinds and "mask" not in given:
            given = {"mask": {kind: kind for kind in tabulated.mask_kinds}} | given
            print(
                f"Each kind of mask is a class: {listed(tabulated.mask_kinds)}. An image without "
                "such a file lacks that class. If some are not classes, such as a second reader's "
                "masks, take them out of data.mask."
            )
        given = tabulated.keys | given
    task, guessed = guess_keys(table, task, given, features, is_download=source.is_dir())
    check_name(Path(name := relative(table.absolute(), path.absolute().parent)))
    return settings | {"task": task, "data": {"table": name} | guessed | given}
