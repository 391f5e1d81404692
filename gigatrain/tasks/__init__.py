"""One file for each task, named as in the config. `base/` has what they share.

To add a task, write `<name>.py` with a subclass of `Task` that it names `TASK`, and add a row to
`TASK_KEYS` in `config/task_keys.py`.
"""

from importlib import import_module

from gigatrain.tasks.base.task import Task

__all__ = ["Task", "find_task"]


def find_task(name: str) -> type[Task]:
    """`name` is a key of `TASK_KEYS`."""
    return import_module(f"{__name__}.{name}").TASK
