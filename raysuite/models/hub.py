"""Names of models on the Hugging Face hub, with an optional `@REVISION`. Needs no torch."""

import os
from pathlib import Path


def split_revision(name: str | Path) -> tuple[str, str | None]:
    """Split `NAME@REVISION`. A local path may contain `@`, and has no revision."""
    if isinstance(name, Path) or os.path.exists(name):
        return str(name), None
    repository, _, revision = name.partition("@")
    return (repository, revision) if revision else (name, None)
