"""The baseline encoders: frozen word vectors, optionally followed by a bidirectional LSTM.

They are transformers models, so that they are saved, loaded and called like any other encoder.
"""

from typing import Any

import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.modeling_outputs import BaseModelOutput

from raysuite.data.readers.word_files import read_word_vectors
from raysuite.storage.filesystem import Location

_LSTM_HIDDEN_SIZE = 300  # in each direction
_LSTM_LAYER_COUNT = 2
# The special tokens contain a space, so that no word of a text can equal one.
_SPECIAL_TOKENS = {name: f"[{name} token]" for name in ("pad", "unk", "cls", "sep")}
# GloVe's corpora were split as the Penn Treebank is: "doesn't" is "does" and "n't".
_TOKEN_PATTERN = r"(?i)\w+(?=n't\b)|n't\b|(?<=\w)'(?:s|re|ve|ll|d|m)\b|\d+(?:[.,:]\d+)+|\w+|\S"


class WordVectorConfig(PreTrainedConfig):
    """The configuration of a `WordVectorEncoder`. `lstm_layers=0` means no LSTM."""

    model_type = "raysuite-word-vectors"

    def __init__(
        self, vocab_size: int = 1, vector_size: int = 1, lstm_layers: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.vocab_size, self.vector_size, self.lstm_layers = vocab_size, vector_size, lstm_layers
        self.hidden_size = 2 * _LSTM_HIDDEN_SIZE if lstm_layers else vector_size


class WordVectorEncoder(PreTrainedModel):
    """An embedding table followed by zero or more bidirectional LSTM layers."""

    config_class = WordVectorConfig

    def __init__(self, config: WordVectorConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.vector_size)
        input_sizes = [config.vector_size, *[config.hidden_size] * (config.lstm_layers - 1)]
        self.onwards, self.backwards = (
            nn.ModuleList(
                nn.LSTM(input_size, _LSTM_HIDDEN_SIZE, batch_first=True)
                for input_size in input_sizes[: config.lstm_layers]
            )
            for _ in range(2)
        )
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Keep torch's default initialization instead of that of transformers."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> BaseModelOutput:
        """Return the word vectors of `input_ids` after the bidirectional LSTM layers, if any."""
        # Only a row's tokens are reversed, so that padding comes last in both directions. torch's
        # packed sequences would do that too, but have no fused kernel on a CPU.
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        lengths = attention_mask.sum(dim=1, keepdim=True)
        reversed_positions = (lengths - 1 - positions) % len(positions)
        row_indices = torch.arange(len(input_ids), device=input_ids.device)[:, None]
        states = self.embed_tokens(input_ids)
        # Only attribution differentiates the vectors. It needs a backward pass in evaluation mode
        # or a second derivative, and cuDNN's LSTM supports neither.
        with torch.backends.cudnn.flags(enabled=not states.requires_grad):
            for forward_lstm, backward_lstm in zip(self.onwards, self.backwards, strict=True):
                reversed_states = backward_lstm(states[row_indices, reversed_positions])[0]
                states = torch.cat(
                    [forward_lstm(states)[0], reversed_states[row_indices, reversed_positions]],
                    dim=-1,
                )
        return BaseModelOutput(last_hidden_state=states)


AutoConfig.register(WordVectorConfig.model_type, WordVectorConfig, exist_ok=True)
AutoModel.register(WordVectorConfig, WordVectorEncoder, exist_ok=True)


def compute_vocabulary_coverage(tokenizer: Any, texts: list[str]) -> float:
    """Return the fraction of the words in `texts` with a vector, ignoring non-alphabetic tokens."""
    encodings = tokenizer.backend_tokenizer.encode_batch(texts, add_special_tokens=False)
    has_vector = [
        token_id != tokenizer.unk_token_id
        for text, encoding in zip(texts, encodings, strict=True)
        for token_id, (start, _) in zip(encoding.ids, encoding.offsets, strict=True)
        if text[start].isalpha()
    ]
    return sum(has_vector) / len(has_vector) if has_vector else 1.0


def build_word_vector_encoder(path: Location, use_lstm: bool, seed: int) -> tuple[Any, Any]:
    """Return a new encoder and tokenizer for the vector file `path`. Unknown words get zeros."""
    words, vectors = read_word_vectors(path)
    vocabulary = {
        word: token_id for token_id, word in enumerate([*_SPECIAL_TOKENS.values(), *words])
    }
    layer_count = _LSTM_LAYER_COUNT if use_lstm else 0
    config = WordVectorConfig(len(_SPECIAL_TOKENS) + len(words), vectors.shape[1], layer_count)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        encoder = WordVectorEncoder(config)
        encoder.embed_tokens.weight.zero_()[len(_SPECIAL_TOKENS) :] = torch.from_numpy(vectors)

    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=_SPECIAL_TOKENS["unk"]))
    # Uncased files still contain a few capitalized entries, such as <UNK>.
    is_cased = sum(word.istitle() for word in words) > len(words) / 100
    normalizer_steps = [normalizers.NFC(), normalizers.Replace("’", "'")]
    tokenizer.normalizer = normalizers.Sequence(
        normalizer_steps + [normalizers.Lowercase()] * (not is_cased)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_TOKEN_PATTERN), "removed", invert=True)
    cls_token, sep_token = (
        (_SPECIAL_TOKENS[name], vocabulary[_SPECIAL_TOKENS[name]]) for name in ("cls", "sep")
    )
    tokenizer.post_processor = processors.BertProcessing(sep_token, cls_token)
    special_tokens = {f"{name}_token": token for name, token in _SPECIAL_TOKENS.items()}
    return encoder, PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens)
