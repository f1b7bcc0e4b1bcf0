"""A pytest plugin that selects the tests with the `needs_gpu` mark, or else their CPU variants."""

import torch

from tests.devices import needs_gpu


def is_selected(item) -> bool:
    """Return whether a test has the `needs_gpu` mark or, without a GPU, is a CPU variant."""
    if torch.cuda.is_available():
        return needs_gpu.mark in item.iter_markers()
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    # Compiling for a CPU takes minutes, and uses another backend than a GPU does.
    return parameters.get("device") == "cpu" and "compiled" not in item.name


def pytest_collection_modifyitems(items):
    items[:] = filter(is_selected, items)
