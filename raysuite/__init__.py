"""Train text classifiers and explain them across whole corpora.

Every public function except `load`, `session` and `show` is also a command of the same name. The
`settings` parameter maps keys such as "train.epochs" to values.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raysuite.errors import JobError, UserError, translate_disk_errors

if TYPE_CHECKING:
    from raysuite.api.audits import audit
    from raysuite.api.cluster_check import check
    from raysuite.api.inference import evaluate, explain, load, predict
    from raysuite.api.inspection import inspect
    from raysuite.api.installation import doctor, setup
    from raysuite.api.papers import newsroom, reproduce
    from raysuite.api.reports import compare, show
    from raysuite.api.robustness import robustness
    from raysuite.api.sessions import session
    from raysuite.api.submission import follow, jobs, stop, submit
    from raysuite.api.sweeps import sweep
    from raysuite.api.training import demo, run, train

__all__ = [
    "JobError",
    "UserError",
    "audit",
    "check",
    "compare",
    "demo",
    "doctor",
    "evaluate",
    "explain",
    "follow",
    "inspect",
    "jobs",
    "load",
    "newsroom",
    "predict",
    "reproduce",
    "robustness",
    "run",
    "session",
    "setup",
    "show",
    "stop",
    "submit",
    "sweep",
    "train",
]

# The `raysuite.api` module of each public function. Each is imported on first use, so that
# `--help` and `inspect` do not import torch or Ray.
_MODULES = {
    "audit": "audits",
    "check": "cluster_check",
    "compare": "reports",
    "demo": "training",
    "doctor": "installation",
    "evaluate": "inference",
    "explain": "inference",
    "follow": "submission",
    "inspect": "inspection",
    "jobs": "submission",
    "load": "inference",
    "newsroom": "papers",
    "predict": "inference",
    "reproduce": "papers",
    "robustness": "robustness",
    "run": "training",
    "session": "sessions",
    "setup": "installation",
    "show": "reports",
    "stop": "submission",
    "submit": "submission",
    "sweep": "sweeps",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    """Import the public function `name`, and wrap it to raise `JobError` on a full disk."""
    if name not in _MODULES:
        raise AttributeError(f"module 'raysuite' has no attribute {name!r}")
    function = getattr(import_module(f"raysuite.api.{_MODULES[name]}"), name)
    globals()[name] = public_function = translate_disk_errors()(function)
    public_function.__module__ = __name__  # pickle looks a function up by its module and name
    return public_function


def __dir__() -> list[str]:
    return __all__
