"""The types of settings whose automatic defaults have been filled in, and `audit.method`'s rules.

`Settings` holds what the user requested, with None for "choose automatically". A field that is
still optional in these types has a meaning for None, or depends on the worker's device.
"""

from typing import Self

from raysuite.config.heads import HEAD_SPECS
from raysuite.config.loader import Overrides, flatten_overrides
from raysuite.config.schema import (
    AttributionMethod,
    AuditSettings,
    IegaSettings,
    ModelSettings,
    Settings,
    TrainSettings,
)

# This replaces an automatically selected attention method that fails the random-baseline check.
# Among the saliency methods with one backward pass, it has the highest flip rate on deletion.
FALLBACK_METHOD = "gradient_norm"


class ResolvedModelSettings(ModelSettings):
    """The `model.*` settings of an existing model. An external classifier has no `head`."""

    max_length: int
    windows: int

    @classmethod
    def from_settings(cls, settings: ModelSettings) -> Self:
        """Convert `settings` to this type. Raise `ValidationError` if `max_length` is unset."""
        return cls(**dict(settings))


class ResolvedAuditSettings(AuditSettings):
    """The `audit.*` settings with a selected attribution method."""

    method: AttributionMethod


class ResolvedTrainSettings(TrainSettings):
    """The `train.*` settings with the defaults that depend on the data and the encoder."""

    epochs: int
    lr: float
    head_steps: int
    eval_steps: int


class ResolvedIegaSettings(IegaSettings):
    """The `iega.*` settings, in which `fraction` is 0 if IEGA is disabled."""

    fraction: float


class InferenceSettings(Settings):
    """Settings that are complete for applying a model."""

    model: ResolvedModelSettings
    audit: ResolvedAuditSettings

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Convert `settings` to this type. Raise `ValidationError` if a default is unresolved."""
        return cls.model_validate(settings, from_attributes=True)


class ResolvedSettings(InferenceSettings):
    """Settings that are complete for training a model, as a run's `config.yaml` stores them."""

    train: ResolvedTrainSettings
    iega: ResolvedIegaSettings


def select_audit_method(settings: Settings, saved_method: str | None = None) -> str:
    """Return `audit.method`, or else an existing model's `saved_method`, or else the default.

    The default requires that `model.head` and `iega.fraction` are resolved.
    """
    if method := settings.audit.method or saved_method:
        return method
    if settings.iega.fraction and not settings.model.reads_aspects:
        # Rationales often exist for some labels only. IEGA makes those words salient in every
        # text, so an unsigned saliency would rank them first where they oppose the prediction.
        return "signed_gradient"
    return HEAD_SPECS[str(settings.model.head)].default_method


def has_explicit_method(*layers: Overrides | None) -> bool:
    """Return whether the user's `layers` set `audit.method`.

    An explicit method is never replaced by `FALLBACK_METHOD` or by occlusion.
    """
    method = None
    for layer in layers:
        method = flatten_overrides(layer or {}).get("audit.method", method)
    return bool(method)
