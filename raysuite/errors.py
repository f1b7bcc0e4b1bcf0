"""The exceptions that raysuite raises deliberately, and builders for their messages."""

import difflib
import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

HF_TOKEN_HINT = "A gated or private model needs HF_TOKEN in the environment of the driver."
_DISK_FULL_MESSAGE = "The disk is full"


class UserError(ValueError):
    """Invalid input or settings. The message names the cause and the fix."""


class JobError(RuntimeError):
    """A failure after work has started. The message has the cause, and the log the traceback."""


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk or an exceeded quota.

    This matches the message, because safetensors and pyarrow do not set `errno`.
    """
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def describe_full_disk(error: BaseException) -> str:
    """Return the user-facing message for a full disk, with the start of the text of `error`."""
    return (
        f"{_DISK_FULL_MESSAGE} ({str(error)[:300]}). Free some space for --out, TMPDIR and the "
        "cache in ~/.cache/raysuite, and repeat the command. It resumes from what was last saved."
    )


@contextmanager
def translate_disk_errors() -> Iterator[None]:
    """Raise `JobError` for a full disk or an exceeded quota, whichever library reported it."""
    try:
        yield
    except Exception as error:
        if is_disk_full(error) and _DISK_FULL_MESSAGE not in str(error):
            raise JobError(describe_full_disk(error)) from error
        raise


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the choice closest to `word`, or "" if none is close."""
    close_matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close_matches[0]}?" if close_matches else ""


def create_encoder_load_error(name: str, cause: Exception) -> UserError:
    """Return the error for a `model.encoder` named `name` that failed to load with `cause`."""
    return UserError(
        f"Cannot load model.encoder={name}: {str(cause).strip().splitlines()[0]} "
        f"Give the name of a Hugging Face encoder, or a directory that holds one. {HF_TOKEN_HINT}"
    )
