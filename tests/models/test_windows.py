"""Documents that exceed the encoder's length limit and are encoded in windows."""

import pyarrow as pa
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel

from raysuite import UserError
from raysuite.config.loader import load_settings
from raysuite.data.synthetic import generate_reviews
from raysuite.explanations.attribution import compute_embedding_gradients
from tests.aspect_reviews import generate_aspect_records, to_example_table
from tests.tiny_models import create_untrained_classifier, save_tiny_encoder

LONG_TEXT = " ".join(generate_reviews(3)["text"].to_pylist()) + " The end"
TEXTS = pa.table({"text": ["Short one", LONG_TEXT, LONG_TEXT * 40]})


@pytest.mark.parametrize("family", ["bert", "roberta", "electra"])
def test_windows_are_encoded_separately_and_pooled_together(tmp_path, family):
    directory = save_tiny_encoder(tmp_path, family)
    classifier, tokenizer = create_untrained_classifier(directory, "aan", max_length=20, windows=30)
    short_document, long_document, truncated_document = documents = tokenizer(TEXTS)
    assert [document.is_truncated for document in documents] == [False, False, True]
    assert (long_document.words[-1], len(truncated_document.tokens)) == ("end", 30 * 18 + 2)

    batch = classifier.collate([document.tokens for document in documents], "cpu")
    states = batch.packing.unpack(classifier.compute_hidden_states(batch))
    token_ids = torch.tensor(long_document.tokens.ids[1:-1])
    reference_encoder = AutoModel.from_pretrained(directory)
    windows = token_ids.tensor_split(-(-len(token_ids) // 18))
    assert len(windows) > 2
    expected = [
        reference_encoder(torch.tensor([[0, *window, 2]]))[0][0, 1:-1] for window in windows
    ]
    assert_close(states[1, 1 : 1 + len(token_ids)], torch.cat(expected), atol=1e-5, rtol=0)

    output = classifier(batch)
    assert_close(output.token_weights.sum(dim=1), torch.ones(3))
    assert_close(
        output.logits[0], classifier(classifier.collate([short_document.tokens], "cpu")).logits[0]
    )
    saliency = compute_embedding_gradients(classifier, batch).compute_saliency(
        "gradient_norm", batch
    )
    assert min(output.token_weights[1, len(token_ids)], saliency[1, len(token_ids)]) > 1e-5


def test_aspect_head_rejects_windows(encoder):
    classifier, tokenizer = create_untrained_classifier(encoder, "spc", max_length=4)
    documents = [
        document.tokens for document in tokenizer(to_example_table(generate_aspect_records(1)))
    ]
    assert len(documents[0]) > 4  # a sentence-aspect pair has a minimum length
    assert classifier(classifier.collate(documents, "cpu")).logits.shape == (2, 3)
    with pytest.raises(UserError, match=r"takes no model\.windows"):
        load_settings({"model.head": "spc", "model.windows": 2})


def test_windows_do_not_change_batches_of_short_documents(encoder):
    """The tensors are equal, and so are the weights and the shapes of CUDA graphs."""
    batches = []
    for window_count in (1, 8):
        classifier, tokenizer = create_untrained_classifier(encoder, "aan", windows=window_count)
        documents = [document.tokens for document in tokenizer(generate_reviews(4))]
        assert classifier.collate.is_single_sequence(documents)
        batches.append(classifier.collate(documents, "cpu"))
    assert_close(*batches, atol=0, rtol=0)
