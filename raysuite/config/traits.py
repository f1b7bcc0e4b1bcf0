"""Facts about a setting that are declared in its field's `Annotated` type.

Resume keys, path handling and sweep planning select their settings by these declarations.
"""

from dataclasses import dataclass
from enum import Flag, auto
from typing import Literal

PathType = Literal["data", "dataset", "function", "encoder", "model", "file", "setting"]


class Trait(Flag):
    """What a setting affects, and where it applies. Combine several traits with `|`."""

    # Every field of `Settings` declares at least one of these effects.
    WEIGHTS = auto()  # affects the trained weights, so a run cannot resume after a change
    WEIGHTS_BY_CONTENT = auto()  # likewise, but it is a path whose content is compared instead
    SCORES = auto()  # affects a document's scores, given the same model and data
    COLUMNS = auto()  # selects the input columns that are copied into the predictions
    POST_SCORING = auto()  # affects only later analyses, and a saved model does not store it
    RESOURCES = auto()  # affects only speed, memory or budget, and may change on resume

    TRAINING_ONLY = auto()  # is ignored by the commands that apply a saved model
    FINE_TUNING_ONLY = auto()  # is ignored with `model.freeze_encoder`
    FEATURE_CACHE = auto()  # sweep trials with equal values share tokens and hidden states
    # A saved model fixes all `model.*` settings, except for those with one of these traits.
    SAVED_OVERRIDABLE = auto()  # may be changed when applying a raysuite model
    EXTERNAL_OVERRIDABLE = auto()  # may be changed when applying an external classifier
    REPAIR_OVERRIDABLE = auto()  # may be changed in a repair, since no weight's shape depends on it

    EFFECTS = WEIGHTS | WEIGHTS_BY_CONTENT | SCORES | COLUMNS | POST_SCORING | RESOURCES


@dataclass(frozen=True)
class InputPath:
    """Marks a setting whose value can name an input file or directory."""

    type: PathType  # selects how `raysuite submit` uploads it
    is_saved_absolute: bool = True  # whether a run's `config.yaml` stores it as an absolute path
