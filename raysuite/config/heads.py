"""The registry of classification heads.

It is in `config` so that settings can be validated without importing torch.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class HeadSpec:
    """The facts about a head that are needed before its class is imported."""

    class_name: str  # a subclass of `Head` in `raysuite/models/heads/NAME.py`
    reads_aspects: bool = False  # whether it classifies an aspect instead of a whole document
    reads_parses: bool = False  # whether it needs a dependency parse
    default_method: str = "gradient_x_input"  # the default of `audit.method`
    setting_keys: tuple[str, ...] = ()  # the settings that all other heads ignore


# The key is the value of `model.head` and the name of the head's module.
HEAD_SPECS = {
    "aan": HeadSpec(
        "AanHead",
        default_method="signed_attention",
        setting_keys=(
            "model.concepts",
            "model.concept_dropout",
            "train.concept_lr",
            "train.diversity_weight",
        ),
    ),
    "san": HeadSpec("SanHead", default_method="signed_attention"),
    "cnn": HeadSpec("CnnHead"),
    "spc": HeadSpec("SpcHead", reads_aspects=True),
    "aen": HeadSpec("AenHead", reads_aspects=True),
    "lcf": HeadSpec(
        "LcfHead", reads_aspects=True, setting_keys=("model.focus", "model.focus_distance")
    ),
    "rgat": HeadSpec(
        "RgatHead",
        reads_aspects=True,
        reads_parses=True,
        setting_keys=("model.relation_heads", "model.relations"),
    ),
}


def format_head_names(conjunction: str, reads_aspects: bool, quote: str = "") -> str:
    """Return the names of the aspect heads or the document heads, such as "aan, san or cnn"."""
    *names, last_name = (
        f"{quote}{name}{quote}"
        for name, spec in HEAD_SPECS.items()
        if spec.reads_aspects == reads_aspects
    )
    return f"{', '.join(names)} {conjunction} {last_name}"
