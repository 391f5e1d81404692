"""Turns what a model or the engine raises into an error that names the image."""

from collections.abc import Iterator
from contextlib import contextmanager

from gigatrain.engine import device_failure, gpu_failure
from gigatrain.errors import Error
from gigatrain.models.factories import describe_failure


@contextmanager
def errors_naming(name: object) -> Iterator[None]:
    try:
        yield
    except Error as error:
        cause = gpu_failure(error) or error
        if cause is error and str(name) in str(error):
            raise
        raise type(cause)(f"{name}: {cause}") from error
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, NameError) as error:
        if failure := gpu_failure(error):
            raise type(failure)(f"{name}: {failure}") from error
        problem = device_failure(error) or (
            f"the model failed with {describe_failure(error).rstrip('.')}. "
            "Check that it takes images of this size and with these channels."
        )
        raise Error(f"{name}: {problem}") from error
