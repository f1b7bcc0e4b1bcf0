"""The type, default and description of every setting. docs/settings.md is generated from them."""

import codecs
import os
import re
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from raysuite.config.heads import HEAD_SPECS, format_head_names
from raysuite.config.traits import InputPath, Trait

AttributionMethod = Literal[
    "signed_attention",
    "attention",
    "gradient_x_input",
    "signed_gradient",
    "gradient_norm",
    "integrated_gradients",
]
if TYPE_CHECKING:
    HeadName = str  # type checkers reject a computed `Literal`
else:
    HeadName = Literal[*HEAD_SPECS]
TINY_ENCODER = "google/bert_uncased_L-2_H-128_A-2"  # for the demo and small-scale reproductions
ATTENTION_METHODS = ("signed_attention", "attention")  # the other methods are saliencies


def _parse_decimal_string(value: Any) -> Any:
    """Convert a string of digits to an int, and return any other value unchanged."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def split_names(value: Any) -> Any:
    """Split a comma-separated string into a list of names, and return any other value unchanged."""
    if isinstance(value, str):
        names = (name.strip(" '\"") for name in value.strip("[]").split(","))
        return [name for name in names if name]
    return value


def _parse_label_map(value: Any) -> Any:
    """Parse `data.label_map` from `OLD:NEW` pairs or a dict, expanding ranges such as `1-2`."""
    if isinstance(value, str):
        pairs = [entry.rpartition(":")[::2] for entry in split_names(value.strip("{}"))]
    elif isinstance(value, dict):
        if any(isinstance(label, bool) for pair in value.items() for label in pair):
            raise ValueError("put quotes around labels such as yes, no, true and false")
        pairs = [
            (str(source), str(target)) for source, target in value.items() if target is not None
        ]
    else:
        return value
    label_map: dict[str, str] = {}
    for source, target in (
        (source.strip(" '\""), target.strip(" '\"")) for source, target in pairs
    ):
        if not source or not target:
            raise ValueError("give each as OLD:NEW, such as 1-2:negative,4-5:positive")
        range_match = re.fullmatch(r"(\d{1,3})-(\d{1,3})", source)
        low, high = sorted(map(int, range_match.groups())) if range_match else (0, 0)
        sources = map(str, range(low, high + 1)) if range_match else [source]
        label_map |= dict.fromkeys(sources, target)
    return label_map or None


CommaSeparated = BeforeValidator(split_names)


class SettingsSection(BaseModel):
    """The base class of immutable settings sections that reject unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )
    shared_traits: ClassVar[Trait] = Trait(0)  # the traits that all fields of the section have

    @classmethod
    def select_fields(cls, traits: Trait) -> list[str]:
        """Return the names of the fields that have any of `traits`, in declaration order.

        A field that declares no effect counts as affecting weights and scores, so that resuming
        never reuses stale results.
        """
        names = []
        for name, field in cls.model_fields.items():
            declared = next((item for item in field.metadata if isinstance(item, Trait)), Trait(0))
            if not declared & Trait.EFFECTS:
                declared |= Trait.WEIGHTS | Trait.SCORES
            if (declared | cls.shared_traits) & traits:
                names.append(name)
        return names

    @classmethod
    def find_input_paths(cls, section: str) -> dict[str, InputPath]:
        """Return the `InputPath` of each field that declares one, by `section.name` key."""
        return {
            f"{section}.{name}": item
            for name, field in cls.model_fields.items()
            for item in field.metadata
            if isinstance(item, InputPath)
        }


class DataSettings(SettingsSection):
    """The `data.*` settings: input files, columns and splits."""

    shared_traits = Trait.FEATURE_CACHE

    train: Annotated[str | None, Trait.WEIGHTS | Trait.TRAINING_ONLY, InputPath("data")] = Field(
        None, description="The training data, as a file, directory or glob."
    )
    dev: Annotated[str | None, Trait.WEIGHTS | Trait.TRAINING_ONLY, InputPath("data")] = Field(
        None,
        description="The dev (validation) data. If unset, a tenth of the training data is held "
        "out.",
    )
    test: Annotated[str | None, Trait.WEIGHTS | Trait.TRAINING_ONLY, InputPath("data")] = Field(
        None,
        description="The test data. If unset, a test split may be held out from the training data, "
        "as [Data](data.md) describes.",
    )
    extra: Annotated[str | None, Trait.WEIGHTS | Trait.TRAINING_ONLY, InputPath("data")] = Field(
        None,
        description="Additional training data, such as perturbed rows. It is never used for the "
        "dev or test split.",
    )
    text: Annotated[str | None, Trait.WEIGHTS] = Field(
        None,
        description="The name of the text column. If unset, it is detected from the column names.",
    )
    label: Annotated[str | None, Trait.WEIGHTS] = Field(
        None,
        description="The name of the label column. If unset, it is detected from the column names.",
    )
    aspect: Annotated[str | None, Trait.WEIGHTS] = Field(
        None,
        description="The name of the aspect column. If unset, it is detected from the column "
        "names.",
    )
    opinions: Annotated[str | None, Trait.WEIGHTS] = Field(
        None,
        description="The name of the column with opinion words or rationales. If unset, it is "
        "detected from the column names.",
    )
    polarities: Annotated[str | None, Trait.WEIGHTS, InputPath("data")] = Field(
        None,
        description="The SemEval XML data that provides the labels for TOWE files, as a file, "
        "directory or glob.",
    )
    parser: Annotated[str, Trait.WEIGHTS | Trait.SCORES] = Field(
        "en_core_web_sm",
        min_length=1,
        description="The name or directory of the spaCy pipeline that parses rows without a "
        "dependency parse for R-GAT.",
    )
    id: Annotated[str | None, Trait.COLUMNS] = Field(
        None, description="The name of the id column. If unset, the id is the zero-based row index."
    )
    keep: Annotated[list[str], CommaSeparated, Trait.COLUMNS] = Field(
        [],
        description="The input columns to copy into the predictions, as a comma-separated list "
        "such as `a,b`.",
    )
    encoding: Annotated[str, Trait.WEIGHTS] = Field(
        "utf-8",
        description="The character encoding of text files. With `utf-8`, UTF-16 and Windows-1252 "
        "are also detected.",
    )
    header: Annotated[bool | None, Trait.WEIGHTS] = Field(
        None,
        description="Whether tables have a header row. If unset, this is detected. Without a "
        "header, columns are named by number, starting at 1.",
    )
    sheet: Annotated[str | None, Trait.WEIGHTS] = Field(
        None, description="The workbook sheet to read. If unset, the only non-empty sheet is read."
    )
    document: Annotated[Literal["file", "line"] | None, Trait.WEIGHTS] = Field(
        None,
        description="Whether each `file` or each `line` of plain text input is one document. If "
        "unset, this is inferred from the file names and directory layout.",
    )
    label_map: Annotated[
        dict[str, str] | None, BeforeValidator(_parse_label_map), Trait.WEIGHTS
    ] = Field(
        None,
        description="A mapping from original to new labels, such as `1-2:negative,4-5:positive`. "
        "Unmapped labels are treated as missing.",
    )
    group: Annotated[str | None, Trait.WEIGHTS | Trait.TRAINING_ONLY] = Field(
        None,
        description="A column to group rows by, such as the author. The automatic split assigns "
        "all rows with the same value to the same split.",
    )
    duplicates: Annotated[Literal["near", "exact"], Trait.WEIGHTS | Trait.TRAINING_ONLY] = Field(
        "near",
        description="Whether the automatic split keeps `near` duplicates in the same split, or "
        "only `exact` duplicates.",
    )
    split_seed: Annotated[int, Trait.WEIGHTS | Trait.TRAINING_ONLY] = Field(
        0,
        ge=0,
        lt=2**32,
        description="The random seed for the automatic split. It affects nothing else.",
    )

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, value: str) -> str:
        try:
            return codecs.lookup(value).name
        except LookupError:
            raise ValueError("not a known encoding; try utf-8, utf-16 or cp1252") from None


class ModelSettings(SettingsSection):
    """The `model.*` settings: the encoder and the classification head."""

    encoder: Annotated[str, Trait.WEIGHTS | Trait.FEATURE_CACHE, InputPath("encoder")] = Field(
        "sentence-transformers/all-MiniLM-L6-v2",
        min_length=1,
        description="A BERT-like Hugging Face encoder, given as a name, `NAME@REVISION` or a "
        "directory. With `model.vectors`, it is `lstm`, or `vectors` to use the word vectors "
        "directly, which is the default for the `cnn` head.",
    )
    vectors: Annotated[str | None, Trait.WEIGHTS | Trait.FEATURE_CACHE, InputPath("file")] = Field(
        None,
        min_length=1,
        description="A file of word vectors in GloVe's text format, to use instead of a pretrained "
        "encoder.",
    )
    head: Annotated[HeadName | None, Trait.WEIGHTS] = Field(
        None,
        description=f"The classification head: {format_head_names('or', False, '`')} for "
        f"documents, and {format_head_names('or', True, '`')} for aspects. If unset, it is `spc` "
        "when the data has aspects, and `aan` otherwise.",
    )
    concepts: Annotated[int, Trait.WEIGHTS] = Field(
        10, ge=1, le=256, description="The number of concepts, K, in the `aan` head."
    )
    concept_dropout: Annotated[float, Trait.WEIGHTS | Trait.REPAIR_OVERRIDABLE] = Field(
        0.02, ge=0, lt=1, description="The dropout probability for concept weights."
    )
    focus: Annotated[Literal["cdw", "cdm"], Trait.WEIGHTS] = Field(
        "cdw",
        description="Whether the `lcf` head down-weights (`cdw`) or masks (`cdm`) tokens that are "
        "far from the aspect.",
    )
    focus_distance: Annotated[int, Trait.WEIGHTS] = Field(
        3,
        ge=0,
        description="The number of tokens on each side of the aspect that the `lcf` head keeps at "
        "full weight.",
    )
    relation_heads: Annotated[int, Trait.WEIGHTS] = Field(
        6, ge=1, le=64, description="The number of relational attention heads in the `rgat` head."
    )
    relations: Annotated[list[str] | None, CommaSeparated, Trait.WEIGHTS] = Field(
        None,
        description="The dependency relation labels that the `rgat` head knows. If unset, they are "
        "taken from the training data.",
    )
    dropout: Annotated[float, Trait.WEIGHTS | Trait.REPAIR_OVERRIDABLE] = Field(
        0.1, ge=0, lt=1, description="The dropout probability in the classification head."
    )
    encoder_dropout: Annotated[
        float | None,
        Trait.WEIGHTS | Trait.FEATURE_CACHE | Trait.FINE_TUNING_ONLY | Trait.REPAIR_OVERRIDABLE,
    ] = Field(
        None,
        ge=0,
        lt=1,
        description="The dropout probability in the encoder. If unset, it is 0 in a run of one "
        "epoch (up to four for an aspect model), and the encoder's own value otherwise.",
    )
    freeze_encoder: Annotated[bool, Trait.WEIGHTS] = Field(
        False, description="Whether to keep the encoder's weights fixed and train only the head."
    )
    max_length: Annotated[
        int | None, Trait.WEIGHTS | Trait.FEATURE_CACHE | Trait.EXTERNAL_OVERRIDABLE
    ] = Field(
        None,
        ge=4,
        description="The maximum number of tokens in one encoder input. If unset, it is the "
        "encoder's limit, capped at 512 except for a Longformer.",
    )
    windows: Annotated[
        int | None, Trait.WEIGHTS | Trait.SCORES | Trait.FEATURE_CACHE | Trait.SAVED_OVERRIDABLE
    ] = Field(
        None,
        ge=1,
        le=1000,
        description="The maximum number of windows of `model.max_length` tokens into which a long "
        "document is split. If unset, it is 1 when `model.max_length` is set or the head reads "
        "aspects, and otherwise as many as fit into 4,096 tokens. It can be changed for a saved "
        "model.",
    )

    labels: Annotated[
        list[str] | None, CommaSeparated, Trait.WEIGHTS | Trait.EXTERNAL_OVERRIDABLE
    ] = Field(
        None,
        description="The data's label names for the outputs of an external classifier, in output "
        "order. If unset, the classifier's own names are used.",
    )

    @model_validator(mode="before")
    @classmethod
    def _set_single_window(cls, values: Any) -> Any:
        """Default `windows` to 1 if `max_length` is set, as it is in saved and external models."""
        if isinstance(values, dict) and values.get("max_length") and values.get("windows") is None:
            return values | {"windows": 1}
        return values

    @model_validator(mode="after")
    def _validate_aspect_head(self) -> Self:
        """Reject an aspect head that is combined with several windows or with word vectors."""
        if self.reads_aspects and self.window_count > 1:
            raise ValueError(
                f"head={self.head} reads the text around its aspect, and takes no model.windows"
            )
        if self.reads_aspects and self.vectors:
            raise ValueError(
                f"head={self.head} reads aspects, and model.vectors serves only "
                + format_head_names("and", reads_aspects=False)
            )
        return self

    @property
    def window_count(self) -> int:
        """The value of `windows`, or 1 while it is unresolved."""
        return self.windows or 1

    @property
    def reads_aspects(self) -> bool:
        return self.head in HEAD_SPECS and HEAD_SPECS[self.head].reads_aspects

    @property
    def reads_parses(self) -> bool:
        return self.head in HEAD_SPECS and HEAD_SPECS[self.head].reads_parses


class TrainSettings(SettingsSection):
    """The `train.*` settings: optimization, evaluation and checkpoints."""

    shared_traits = Trait.TRAINING_ONLY

    epochs: Annotated[int | None, Trait.WEIGHTS] = Field(
        None,
        ge=1,
        description="The number of training epochs. If unset, it is between 1 and 10, with more "
        "for a smaller corpus, as [Training](training.md) describes.",
    )
    batch_size: Annotated[int, Trait.WEIGHTS] = Field(
        32,
        ge=1,
        description="The global batch size: the number of documents per optimizer step, across all "
        "workers.",
    )
    lr: Annotated[float | None, Trait.WEIGHTS | Trait.FINE_TUNING_ONLY] = Field(
        None,
        gt=0,
        description="The peak learning rate of the encoder. If unset, it ranges from 3e-4 to "
        "1.5e-5 by the encoder's hidden size, and equals `train.head_lr` with `model.vectors`.",
    )
    head_lr: Annotated[float, Trait.WEIGHTS] = Field(
        1e-3, gt=0, description="The peak learning rate of the head."
    )
    concept_lr: Annotated[float, Trait.WEIGHTS] = Field(
        1e-2, gt=0, description="The peak learning rate of the concept vectors."
    )
    weight_decay: Annotated[float, Trait.WEIGHTS] = Field(
        0.01, ge=0, description="The weight decay of AdamW. It applies only to weight matrices."
    )
    warmup: Annotated[float, Trait.WEIGHTS] = Field(
        0.1,
        ge=0,
        lt=1,
        description="The fraction of steps over which the learning rate rises to its peak.",
    )
    head_steps: Annotated[int | None, Trait.WEIGHTS | Trait.FINE_TUNING_ONLY] = Field(
        None,
        ge=0,
        description="The number of initial steps that train only the head. If unset, it is 30% of "
        "the steps up to 100, and 0 for aspect models and word vectors.",
    )
    clip_norm: Annotated[float, Trait.WEIGHTS] = Field(
        1.0, ge=0, description="The maximum gradient norm. 0 disables gradient clipping."
    )
    diversity_weight: Annotated[float, Trait.WEIGHTS] = Field(
        2.0,
        ge=0,
        description="The weight of the concept diversity penalty in the loss. For the LSTM "
        "encoder, the default is 0.2.",
    )
    eval_steps: Annotated[int | None, Trait.WEIGHTS] = Field(
        None,
        ge=1,
        description="The number of steps between dev evaluations, each of which saves a "
        "checkpoint. If unset, evaluation runs every epoch, and at least three times per run.",
    )
    checkpoint_steps: Annotated[int | None, Trait.RESOURCES] = Field(
        None,
        ge=1,
        description="The number of steps between additional checkpoints, which are saved without a "
        "dev evaluation.",
    )
    checkpoint_minutes: Annotated[float, Trait.RESOURCES] = Field(
        10.0, gt=0, description="The maximum time between checkpoints, in minutes."
    )
    patience: Annotated[int, Trait.WEIGHTS] = Field(
        4,
        ge=0,
        description="The number of dev evaluations without improvement after which training stops. "
        "0 disables early stopping.",
    )
    seed: Annotated[int, Trait.WEIGHTS] = Field(
        0,
        ge=0,
        lt=2**32,
        description="The random seed for the head's initialization, the data order and dropout.",
    )
    accumulation: Annotated[int, Trait.RESOURCES] = Field(
        1,
        ge=1,
        description="The minimum number of micro-batches into which each worker splits its part of "
        "a batch.",
    )
    batch_tokens: Annotated[int | None, Trait.RESOURCES] = Field(
        None,
        ge=1,
        description="The maximum number of tokens in a training micro-batch. If unset, it is 2,048 "
        "on a CPU and 16,384 on a GPU.",
    )
    shuffle_rows: Annotated[int, Trait.WEIGHTS] = Field(
        65_536,
        ge=1,
        description="The number of rows that a worker holds in memory and reshuffles in each "
        "epoch.",
    )
    cache_gb: Annotated[float, Trait.RESOURCES] = Field(
        2.0,
        ge=0,
        description="The memory per worker for caching a frozen encoder's hidden states, in "
        "gigabytes.",
    )


class IegaSettings(SettingsSection):
    """The `iega.*` settings: supervising saliency with opinion words."""

    shared_traits = Trait.TRAINING_ONLY

    fraction: Annotated[float | None, Trait.WEIGHTS] = Field(
        None,
        ge=0,
        le=1,
        description="The fraction of annotated training rows whose opinion words supervise the "
        "saliency. 0 disables IEGA. If unset, all annotated rows are used.",
    )
    weight: Annotated[float, Trait.WEIGHTS] = Field(
        0.4, ge=0, description="The weight λ of the IEGA loss."
    )
    ramp: Annotated[float, Trait.WEIGHTS] = Field(
        0.3,
        ge=0,
        le=1,
        description="The fraction of steps over which the weight of the IEGA loss rises from 0 to "
        "`iega.weight`.",
    )
    dropout: Annotated[bool, Trait.WEIGHTS] = Field(
        False,
        description="Whether dropout stays enabled in the forward pass that computes the IEGA "
        "loss.",
    )
    loss: Annotated[Literal["signed", "share"], Trait.WEIGHTS] = Field(
        "signed",
        description="The form of the IEGA loss. `share` is the paper's, and maximizes the fraction "
        "of saliency on opinion words. `signed` also requires those words to support the label.",
    )
    shuffled: Annotated[bool, Trait.WEIGHTS] = Field(
        False,
        description="Whether to replace each row's opinion words with equally many random words, "
        "as a control experiment.",
    )


class DeepSpeedSettings(SettingsSection):
    """The `deepspeed.*` settings: ZeRO, precision and memory use in training."""

    shared_traits = Trait.TRAINING_ONLY

    zero_stage: Annotated[
        Literal[0, 1, 2, 3], BeforeValidator(_parse_decimal_string), Trait.WEIGHTS
    ] = Field(0, description="The ZeRO stage, from 0 (no sharding) to 3.")
    precision: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Trait.WEIGHTS] = Field(
        "auto",
        description="The training precision. `auto` is float32 on a CPU and bfloat16 on a GPU. On "
        "GPUs without bfloat16 it is float16, or float32 with IEGA or `repair.method=penalty`.",
    )
    activation_checkpointing: Annotated[bool, Trait.RESOURCES] = Field(
        False,
        description="Whether to recompute the encoder's activations in the backward pass to save "
        "memory.",
    )
    offload_optimizer: Annotated[bool, Trait.WEIGHTS] = Field(
        False,
        description="Whether to keep the optimizer state in CPU memory. This requires ZeRO stage "
        "1, 2 or 3.",
    )
    config: Annotated[
        str | None, Trait.WEIGHTS_BY_CONTENT, InputPath("setting", is_saved_absolute=False)
    ] = Field(
        None,
        description="A DeepSpeed JSON file to merge into the generated DeepSpeed configuration.",
    )

    @model_validator(mode="after")
    def _validate_offload_stage(self) -> Self:
        if self.offload_optimizer and self.zero_stage == 0:
            raise ValueError("offload_optimizer needs deepspeed.zero_stage=1, 2 or 3")
        return self


class ClusterSettings(SettingsSection):
    """The `cluster.*` settings: the Ray cluster and its workers."""

    address: Annotated[str | None, Trait.RESOURCES] = Field(
        None,
        description="The address of a running Ray cluster, as `HOST:PORT` or `auto`. If unset, a "
        "Ray job uses its own cluster, and any other command starts an embedded Ray.",
    )
    workers: Annotated[int | None, Trait.RESOURCES] = Field(
        None,
        ge=1,
        description="The number of worker processes that train or score. If unset, there is one "
        "per GPU. Without GPUs, one worker trains and up to 8 per node score. In a sweep, it is "
        "the number per trial, by default 1.",
    )
    device: Annotated[Literal["auto", "cpu", "gpu"], Trait.RESOURCES] = Field(
        "auto",
        description="The device type for training and scoring: `cpu`, `gpu`, or `auto` to use GPUs "
        "if there are any.",
    )
    cpus: Annotated[int | None, Trait.RESOURCES] = Field(
        None,
        ge=1,
        description="The number of CPU cores for the embedded Ray. If unset, all cores are used.",
    )
    retries: Annotated[int, Trait.RESOURCES] = Field(
        3,
        ge=0,
        description="The maximum number of consecutive retries after worker or node failures. "
        "Saved progress resets the count.",
    )
    wait_minutes: Annotated[float, Trait.RESOURCES] = Field(
        30.0,
        gt=0,
        description="The timeout, in minutes, for the autoscaler to add nodes. After it, a command "
        "continues with the available nodes, or fails if none can do the work.",
    )

    @property
    def use_gpu(self) -> bool | None:
        """True or False if `device` requires or forbids GPUs, and None for `auto`."""
        return {"auto": None, "cpu": False, "gpu": True}[self.device]

    @property
    def resolved_address(self) -> str | None:
        """The address of the Ray cluster to join, or None to start an embedded Ray."""
        return self.address or ("auto" if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else None)


class ScoreSettings(SettingsSection):
    """The `score.*` settings: batching and precision in inference."""

    batch_tokens: Annotated[int | None, Trait.RESOURCES] = Field(
        None,
        ge=1,
        description="The maximum number of tokens in a scoring batch. If unset, it is 1,024 on a "
        "CPU, and on a GPU 32,768, or 8,192 for a gradient-based saliency method.",
    )
    precision: Annotated[Literal["auto", "float32", "bfloat16", "int8"], Trait.SCORES] = Field(
        "auto",
        description="The encoder's precision in scoring. On a GPU, `auto` is bfloat16 for "
        "attention methods, and for a saliency method whose rankings agree with float32 on a "
        "sample. Otherwise it is float32. `int8` is faster on an x86 CPU, and scores the documents "
        "near a decision boundary again in float32.",
    )
    block_rows: Annotated[int | None, Trait.RESOURCES] = Field(
        None,
        ge=1,
        description="The number of rows per Ray Data block. If unset, it is chosen from the length "
        "of the texts.",
    )


class SpeedSettings(SettingsSection):
    """The `speed.*` settings: optional fast kernels."""

    packed: Annotated[bool, Trait.RESOURCES] = Field(
        True,
        description="Whether to run the encoder on packed sequences without padding. `false` uses "
        "the padded implementation of transformers.",
    )
    compile: Annotated[bool | None, Trait.RESOURCES] = Field(
        None,
        description="Whether to compile the packed encoder layers. If unset, they are compiled "
        "when the job is large enough to recover the compilation time.",
    )
    flash_attention: Annotated[bool | None, Trait.RESOURCES] = Field(
        None,
        description="Whether to use variable-length flash attention, which needs a GPU and half "
        "precision. If unset, it is used if it passes the self-test. `true` skips the self-test.",
    )
    cuda_graphs: Annotated[bool | None, Trait.RESOURCES] = Field(
        None,
        description="Whether to replay micro-batches and the optimizer step as CUDA graphs. If "
        "unset, they are used where they apply and pass the self-test. `true` skips the self-test.",
    )


class AuditSettings(SettingsSection):
    """The `audit.*` settings: attribution, keywords and shortcut tests."""

    method: Annotated[AttributionMethod | None, Trait.SCORES] = Field(
        None,
        description="The attribution method: `signed_attention`, `attention`, `gradient_x_input`, "
        "`signed_gradient`, `gradient_norm` or `integrated_gradients`. If unset, a saved model "
        "keeps its method. Training selects `signed_gradient` for a document model with IEGA, else "
        "`signed_attention` for `aan` and `san`, and `gradient_x_input` for other heads.",
    )
    compare: Annotated[
        list[AttributionMethod | Literal["random"]] | None, CommaSeparated, Trait.SCORES
    ] = Field(
        None,
        description="The attribution methods, or `random`, to evaluate alongside `audit.method`. "
        "If unset, they are a random ranking and, for a saliency method, attention. "
        "`signed_gradient` is also compared with `gradient_x_input`.",
    )
    edited_rows: Annotated[int, Trait.POST_SCORING] = Field(
        2000,
        ge=1,
        description="The approximate maximum number of rows sampled for the faithfulness metrics. "
        "It is ignored if the corpus has opinion annotations.",
    )
    reference: Annotated[str | None, Trait.SCORES, InputPath("data", is_saved_absolute=False)] = (
        Field(
            None,
            min_length=1,
            description="The documents that substitute for the training data of an external "
            "classifier. If unset, a part of the first corpus is used.",
        )
    )
    steps: Annotated[int, Trait.SCORES] = Field(
        32, ge=1, le=1000, description="The number of interpolation steps for integrated gradients."
    )
    unit: Annotated[Literal["word", "piece"], Trait.SCORES] = Field(
        "word",
        description="Whether attributions are counted and ranked per `word` or per subword token "
        "(`piece`).",
    )
    sum_over: Annotated[Literal["all", "heaviest"], Trait.SCORES] = Field(
        "all",
        description="Whether keyword scores sum over `all` words of each document, or only over "
        "the five with the highest attribution (`heaviest`).",
    )
    gamma: Annotated[float | None, Trait.SCORES] = Field(
        None,
        gt=0,
        description="The smoothing constant γ that is added to a word's count in its keyword "
        "score. If unset, it is the number of training documents divided by 40.",
    )
    smoothing: Annotated[float | None, Trait.SCORES] = Field(
        None,
        gt=0,
        description="The smoothing constant λ of the Naive Bayes consistency check. If unset, it "
        "is 1 for two labels and 1.2 otherwise.",
    )
    words: Annotated[str | None, Trait.POST_SCORING, InputPath("file")] = Field(
        None,
        min_length=1,
        description="A file of words that are always tested as shortcuts. If unset, the words that "
        "the model was repaired for are tested.",
    )
    edits: Annotated[int | None, Trait.POST_SCORING] = Field(
        None,
        ge=0,
        le=200_000,
        description="The number of perturbed documents to score when testing shortcuts. 0 disables "
        "the tests. If unset, it is 12% of the documents, at most 20,000, and at least the smaller "
        "of 2,500 and twice the documents. The default tests use less of that on long documents, "
        "and stop early once they are decided.",
    )


class RepairSettings(SettingsSection):
    """The `repair.*` settings: fine-tuning a model to stop relying on listed words."""

    shared_traits = Trait.TRAINING_ONLY

    model: Annotated[str | None, Trait.WEIGHTS_BY_CONTENT, InputPath("model")] = Field(
        None,
        min_length=1,
        description="The run or Hugging Face classifier to repair by fine-tuning.",
    )
    words: Annotated[str | None, Trait.WEIGHTS_BY_CONTENT, InputPath("file")] = Field(
        None,
        min_length=1,
        description="A file of the words that the model must stop relying on, one per line.",
    )
    method: Annotated[
        Literal["substitution", "insertion", "removal", "penalty"] | None, Trait.WEIGHTS
    ] = Field(
        None,
        description="How the model unlearns the words. `removal` deletes them from the training "
        "texts, `insertion` also inserts them at random regardless of the label, "
        "`substitution` also exchanges them with words that occur in the same contexts, and "
        "`penalty` penalizes their saliency. If unset, it is `substitution`.",
    )

    @property
    def is_requested(self) -> bool:
        """Whether any `repair.*` setting has a value."""
        return bool(self.model or self.words or self.method)


class Settings(SettingsSection):
    """All settings of a run, by section."""

    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    iega: IegaSettings = IegaSettings()
    deepspeed: DeepSpeedSettings = DeepSpeedSettings()
    cluster: ClusterSettings = ClusterSettings()
    score: ScoreSettings = ScoreSettings()
    speed: SpeedSettings = SpeedSettings()
    audit: AuditSettings = AuditSettings()
    repair: RepairSettings = RepairSettings()

    @model_validator(mode="after")
    def _validate_vector_precision(self) -> Self:
        """Reject a reduced precision for a model on word vectors."""
        # Torch's fused LSTMs turn bfloat16 into float16 on a GPU, and refuse it on many CPUs.
        precisions = {self.deepspeed.precision, self.score.precision} - {"auto", "float32"}
        if self.model.vectors and precisions:
            raise ValueError(
                f"a model on model.vectors runs in float32, and not in {min(precisions)}"
            )
        return self

    @model_validator(mode="after")
    def _validate_int8(self) -> Self:
        """Reject the settings that `score.precision=int8` cannot run with."""
        conflicts = {
            "cluster.device=gpu": self.cluster.device == "gpu",
            "speed.packed=false": not self.speed.packed,
            "speed.compile=true": self.speed.compile,
        }
        conflict = next((setting for setting, is_set in conflicts.items() if is_set), None)
        if self.score.precision == "int8" and conflict:
            raise ValueError(f"score.precision=int8 does not support {conflict}. Leave one out")
        return self

    @model_validator(mode="after")
    def _validate_signed_attention(self) -> Self:
        """Reject the `signed_attention` method for an aspect head."""
        methods = [self.audit.method, *(self.audit.compare or [])]
        if self.model.reads_aspects and "signed_attention" in methods:
            raise ValueError(
                f"signed_attention reads each token alone, and model.head={self.model.head} needs "
                "an aspect. Choose attention or a saliency"
            )
        return self

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the value of every setting under its `section.name` key."""
        return {
            f"{section}.{name}": value
            for section, values in self.model_dump().items()
            for name, value in values.items()
        }

    def select_values(self, traits: Trait) -> dict[str, Any]:
        """Return the values of the settings that have any of `traits`, by `section.name` key."""
        values = self.to_flat_dict()
        return {key: values[key] for key in select_keys(traits)}


@cache
def select_keys(traits: Trait) -> tuple[str, ...]:
    """Return the `section.name` keys of the run settings that have any of `traits`, in order."""
    return tuple(
        f"{section}.{name}"
        for section, values in Settings()
        for name in values.select_fields(traits)
    )


POST_SCORING_AUDIT_FIELDS = set(AuditSettings.select_fields(Trait.POST_SCORING))
RUN_INPUT_PATHS = {
    key: path
    for section, values in Settings()
    for key, path in values.find_input_paths(section).items()
}
