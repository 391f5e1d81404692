"""Errors that a user can mend. Each message names the cause and the fix."""


class Error(Exception):
    """Base of every error that gigatrain raises for its users."""


class UnsupportedModel(Error):
    """The model cannot be run tile by tile with the result it has on the whole image."""


class UnsupportedBackward(UnsupportedModel, RuntimeError):
    """An unsupported backward pass. It is also a `RuntimeError`, as autograd's own errors are."""


def causes(error: BaseException) -> list[BaseException]:
    """The error, and those that led to it."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain
