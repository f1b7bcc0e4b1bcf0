"""Saving and loading of weights: the encoder in the Hugging Face layout, the head in one file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from raysuite.config.resolved import ResolvedModelSettings
from raysuite.errors import UserError
from raysuite.models.classifier import Classifier
from raysuite.models.encoders import load_encoder, suppress_transformers_output
from raysuite.models.huggingface_classifier import (
    HuggingFaceClassifier,
    load_huggingface_classifier,
)
from raysuite.models.saved_model import HEAD_WEIGHTS_FILE, SavedModel


def save_encoder(encoder: Any, directory: Path) -> None:
    """Save a transformers model's configuration and unsharded weights to `directory`."""
    _save_transformers_model(encoder, _copy_state_dict_to_cpu(encoder), directory)


@dataclass(frozen=True)
class WeightSnapshot:
    """A copy of a classifier's weights in host memory, which another thread can save once."""

    head_weights: dict[str, Tensor] | None
    model: Any  # the transformers model, or None. Its live weights are not read again.
    model_weights: dict[str, Tensor]

    @classmethod
    def from_classifier(cls, classifier: Classifier, should_save_encoder: bool) -> "WeightSnapshot":
        """Copy the head and, if `should_save_encoder`, the encoder, or a whole external model."""
        if isinstance(classifier, HuggingFaceClassifier):  # transformers must be able to load it
            return cls(None, classifier.model, _copy_state_dict_to_cpu(classifier.model))
        head_weights = _copy_state_dict_to_cpu(classifier.head)
        if not should_save_encoder:
            return cls(head_weights, None, {})
        return cls(head_weights, classifier.encoder, _copy_state_dict_to_cpu(classifier.encoder))

    def save(self, directory: Path) -> None:
        """Write the weight files to `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        if self.head_weights is not None:
            save_file(self.head_weights, directory / HEAD_WEIGHTS_FILE)
            _set_weight_file_permissions(directory)
        if self.model is not None:
            _save_transformers_model(self.model, self.model_weights, directory)


def save_trained_weights(
    classifier: Classifier, directory: Path, should_save_encoder: bool
) -> None:
    """Save the head and, if `should_save_encoder`, the encoder. Save an external model in full."""
    WeightSnapshot.from_classifier(classifier, should_save_encoder).save(directory)


def load_classifier(model: SavedModel, encoder: Any = None) -> Classifier:
    """Load the classifier of `model`. Pass its `encoder` if that is already loaded."""
    directory, label_count = model.fetch_local_directory(), len(model.labels)
    try:
        if model.is_external:
            return load_huggingface_classifier(directory, model.settings, dropout=None)
        return read_classifier(directory, label_count, model.settings, None, encoder)
    except SafetensorError as error:
        raise UserError(f"The weights in {model.directory} are damaged: {error}") from None


def read_classifier(
    directory: Path,
    label_count: int,
    settings: ResolvedModelSettings,
    dropout: float | None,
    encoder: Any = None,
) -> Classifier:
    """Load a raysuite classifier in evaluation mode from the local `directory`.

    `dropout=None` keeps the encoder's dropout probabilities. A given `encoder` is reused.
    """
    if encoder is None:
        encoder = load_encoder(directory, dropout)
    classifier = Classifier(encoder, label_count, settings)
    classifier.head.load_state_dict(load_file(directory / HEAD_WEIGHTS_FILE))
    return classifier.eval()


def _save_transformers_model(model: Any, weights: dict[str, Tensor], directory: Path) -> None:
    """Save the configuration of `model` with `weights`, which transformers empties."""
    with suppress_transformers_output():
        model.save_pretrained(directory, state_dict=weights, max_shard_size="1000GB")
    _set_weight_file_permissions(directory)


def _set_weight_file_permissions(directory: Path) -> None:
    """Give the safetensors files the read and write permissions of `directory`."""
    # safetensors creates owner-only files regardless of the umask.
    for weights_path in directory.glob("*.safetensors"):
        weights_path.chmod(directory.stat().st_mode & 0o666)


def _copy_state_dict_to_cpu(module: Any) -> dict[str, Any]:
    # Under ZeRO all parameters are views of one buffer, which safetensors refuses.
    return {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}
