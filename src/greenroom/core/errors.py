"""The errors whose message alone tells the user what to do."""

import difflib
import functools
import importlib
import logging
from collections.abc import Iterable
from typing import Any

_OTHER_NAMES = {"lr": "learning_rate", "gamma": "discount", "buffer_size": "max_replay_size", "num_steps": "steps"}


class InputError(ValueError):
    """A setting, file or environment that cannot be used. The command exits with status 2."""


class RunError(RuntimeError):
    """A run failed for a known reason, such as a full disk. The command exits with status 1."""


class Diverged(RunError):
    """Some weight or output is no longer finite."""

    def __init__(self, what: str) -> None:
        super().__init__(f"Learning diverged: {what} is not finite. Try a lower learning_rate.")


def unknown(kind: str, name: str, known: Iterable[str], listing: str = "greenroom train AGENT --help") -> InputError:
    """The error for a name that is not among `known`, with the closest match or the choices."""
    choices = sorted(known)
    if len(choices) <= 16:
        return InputError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices)}.")
    meant = _OTHER_NAMES.get(name.lstrip("-").replace("-", "_"), name)
    close = difflib.get_close_matches(meant, choices, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"`{listing}` lists them all."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


@functools.cache
def notice_once(message: str) -> None:
    """For a warning that every copy of an environment, or every evaluation, would repeat."""
    logging.getLogger("greenroom").warning("%s", message)


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{needed_by} needs Greenroom's `{extra}` extra ({error}). In the checkout, run: pip install '.[{extra}]'"
        ) from None
