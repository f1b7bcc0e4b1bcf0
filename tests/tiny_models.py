"""Tiny encoders with random weights and locally trained tokenizers. Nothing is downloaded."""

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from raysuite.config.schema import ModelSettings
from raysuite.data.synthetic import generate_reviews
from raysuite.data.tokenization import WordTokenizer
from raysuite.models.classifier import Classifier
from raysuite.models.encoders import load_encoder
from raysuite.models.saved_model import load_saved_tokenizer

SPECIAL_TOKENS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
MAX_POSITIONS = 66
TINY_DIMENSIONS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
FAMILIES = {
    "bert": ("wordpiece", {"intermediate_size": 32}),
    "distilbert": ("wordpiece", {"hidden_dim": 32}),
    "roberta": ("bytes", {"intermediate_size": 32}),
    "xlm-roberta": ("metaspace", {"intermediate_size": 32}),
    "modernbert": ("bytes", {"intermediate_size": 32, "local_attention": 8, "cls_token_id": 0}),
    "longformer": ("bytes", {"intermediate_size": 32, "attention_window": [8, 16]}),
    "electra": ("wordpiece", {"intermediate_size": 32, "embedding_size": 16}),  # cannot be packed
}


def build_tokenizer(tokenizer_type):
    texts = generate_reviews(200)["text"].to_pylist()
    if tokenizer_type == "wordpiece":
        letters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
        # Only short words are in the vocabulary, so that the others split into several tokens.
        words = {word.strip(".").lower() for text in texts for word in text.split()}
        stems = sorted({word[:5] for word in words if word.isalpha()} - set(letters))
        vocabulary = SPECIAL_TOKENS + letters + [f"##{letter}" for letter in letters] + stems
        token_ids = {token: token_id for token_id, token in enumerate(vocabulary)}
        tokenizer = Tokenizer(models.WordPiece(token_ids, unk_token="[UNK]"))
        tokenizer.add_special_tokens(SPECIAL_TOKENS)
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        is_byte_level = tokenizer_type == "bytes"
        tokenizer = Tokenizer(models.BPE(unk_token="[UNK]"))
        tokenizer.pre_tokenizer = (
            pre_tokenizers.ByteLevel(add_prefix_space=False)
            if is_byte_level
            else pre_tokenizers.Metaspace()
        )
        trainer = trainers.BpeTrainer(
            vocab_size=400 if is_byte_level else 150,
            special_tokens=SPECIAL_TOKENS,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if is_byte_level else [],
            show_progress=False,
        )
        tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", 0), ("[SEP]", 2)],
    )
    return tokenizer


def save_tiny_encoder(directory, family="bert", **overrides):
    tokenizer_type, family_config = FAMILIES[family]
    tokenizer = build_tokenizer(tokenizer_type)
    config = AutoConfig.for_model(
        family,
        vocab_size=tokenizer.get_vocab_size(),
        pad_token_id=1,
        initializer_range=0.2,  # large enough that context visibly changes a token's state
        **{"max_position_embeddings": MAX_POSITIONS} | TINY_DIMENSIONS | family_config | overrides,
    )
    torch.manual_seed(0)
    AutoModel.from_config(config).save_pretrained(directory)
    special_tokens = dict(
        zip(["cls_token", "pad_token", "sep_token", "unk_token"], SPECIAL_TOKENS, strict=True)
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens).save_pretrained(directory)
    return directory


def create_tiny_settings(head, max_length=64, **overrides):
    defaults = {"concepts": 3, "relations": ["det", "nsubj"], "relation_heads": 2}
    return ModelSettings(head=head, max_length=max_length, **defaults | overrides)


def create_word_tokenizer(tokenizer_json, max_length, head="aan"):
    return WordTokenizer(tokenizer_json, create_tiny_settings(head, max_length), "en_core_web_sm")


def create_untrained_classifier(encoder_directory, head, **overrides):
    """Return a three-label classifier on the encoder in `encoder_directory`, and its tokenizer."""
    torch.manual_seed(0)
    settings = create_tiny_settings(head, **overrides)
    classifier = Classifier(load_encoder(encoder_directory, settings.encoder_dropout), 3, settings)
    return classifier.eval(), load_saved_tokenizer(encoder_directory, settings, "en_core_web_sm")
