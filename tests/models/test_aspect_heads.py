"""The aspect heads against the same networks written out for one unpadded example."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel

from raysuite.data.schema import NO_TAG, TokenRole
from raysuite.models.batch import NO_ROLE
from raysuite.models.heads.lcf import compute_focus_weights
from tests.aspect_reviews import generate_aspect_records, to_example_table
from tests.tiny_models import create_untrained_classifier

EXAMPLES = to_example_table(generate_aspect_records(4))


class ReferenceHeads:
    """Unbatched reference heads on unmodified transformers, which encodes each sequence alone."""

    def __init__(self, directory, document):
        encoder = AutoModel.from_pretrained(directory)
        ids, roles = torch.tensor(document.ids).long(), torch.tensor(document.roles)
        sentence_ids = ids[roles <= TokenRole.SEP]
        aspect_ids = torch.tensor([0, *ids[roles == TokenRole.ASPECT], 2])
        segment_ids = (torch.arange(len(ids)) >= len(sentence_ids)).long()
        pair_output = encoder(ids[None], token_type_ids=segment_ids[None])
        self.pair_states = pair_output.last_hidden_state[0]
        self.pooled_state = pair_output.pooler_output[0]
        self.sentence_states, self.aspect_states = (
            encoder(sequence[None])[0][0] for sequence in (sentence_ids, aspect_ids)
        )
        self.document = document

    def compute_spc_logits(self, head):
        return head.to_labels(self.pooled_state)

    def compute_aen_logits(self, head):
        def attend(block, keys, queries):
            head_outputs = []
            projections = block.keys(keys).chunk(8, 1), block.queries(queries).chunk(8, 1)
            for head_keys, head_queries in zip(*projections, strict=True):
                key_weight, query_weight = block.key_score.weight[0], block.query_score.weight[0]
                rows = [
                    torch.tanh(head_keys @ key_weight + query @ query_weight).softmax(0) @ head_keys
                    for query in head_queries
                ]
                head_outputs.append(torch.stack(rows))
            return block.output(torch.cat(head_outputs, dim=1))

        context, target = self.sentence_states, self.aspect_states
        context_hidden = head.sentence_pointwise(attend(head.sentence_on_itself, context, context))
        target_hidden = head.aspect_pointwise(attend(head.aspect_on_sentence, context, target))
        target_context = attend(head.second_reading, context_hidden, target_hidden)
        return head.to_labels(
            torch.cat([context_hidden.mean(0), target_context.mean(0), target_hidden.mean(0)])
        )

    def compute_lcf_logits(self, head):
        sentence_length, roles = len(self.sentence_states), self.document.roles.tolist()
        aspect_start, aspect_length = roles.index(TokenRole.ASPECT), roles.count(TokenRole.ASPECT)
        local_states = torch.zeros_like(self.pair_states)
        for position in range(sentence_length):
            distance = max(
                0, aspect_start - position, position - (aspect_start + aspect_length - 1)
            )
            local_states[position] = self.sentence_states[position] * (
                1 if distance <= 3 else 1 - (distance - 3) / sentence_length
            )
        mixed_states = head.mix(torch.cat([local_states, self.pair_states], dim=1))
        scores = head.query(mixed_states) @ head.key(mixed_states).T / 4  # one head of size 16
        attention_output = scores.softmax(1) @ head.value(mixed_states)
        return head.to_labels(head.pooler(torch.tanh(attention_output[0])))

    def compute_rgat_logits(self, head):
        tags = torch.tensor(self.document.tags).long()
        word_states = self.pair_states[tags != NO_TAG]
        tag_vectors = head.tag_vectors(tags[tags != NO_TAG])
        attention_output = torch.stack(
            [scorer(tag_vectors)[:, 0].softmax(0) @ word_states for scorer in head.scorers]
        )
        return head.to_labels(torch.cat([attention_output.mean(0), self.pooled_state]))


@pytest.mark.parametrize("head", ["spc", "aen", "lcf", "rgat"])
def test_aspect_head_matches_unbatched_reference(encoder, head):
    classifier, tokenizer = create_untrained_classifier(encoder, head)
    documents = [document.tokens for document in tokenizer(EXAMPLES)]
    assert len(set(map(len, documents))) > 2
    batch = classifier.collate(documents, "cpu")
    output = classifier(batch)
    expected = [
        getattr(ReferenceHeads(encoder, tokens), f"compute_{head}_logits")(classifier.head)
        for tokens in documents
    ]
    assert_close(output.logits, torch.stack(expected), atol=1e-5, rtol=0)
    assert_close((output.token_weights * batch.is_word).sum(dim=1), torch.ones(len(documents)))


def test_focus_weights_match_hand_computed_values():
    """The sentence has ten tokens, with the aspect at 5 and 6. The query and padding follow."""
    sentence = [
        TokenRole.CLS,
        *[TokenRole.LEFT_CONTEXT] * 4,
        TokenRole.ASPECT,
        TokenRole.ASPECT,
        *[TokenRole.RIGHT_CONTEXT] * 2,
    ]
    query = [TokenRole.ASPECT_QUERY, TokenRole.ASPECT_QUERY, TokenRole.FINAL_SEP]
    roles = torch.tensor([[*sentence, TokenRole.SEP, *query, NO_ROLE]])
    assert compute_focus_weights(roles, "cdm", 2).tolist() == [
        [0, 0, 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0]
    ]
    expected_cdw_weights = [[0.7, 0.8, 0.9, 1, 1, 1, 1, 1, 1, 0.9, 0, 0, 0, 0]]
    assert_close(compute_focus_weights(roles, "cdw", 2), torch.tensor(expected_cdw_weights))


@pytest.mark.parametrize(
    ("head", "focus", "should_differ"),
    [("lcf", "cdm", True), ("lcf", "cdw", True), ("rgat", "cdw", True), ("spc", "cdw", False)],
)
def test_position_aware_heads_distinguish_repeated_aspect_terms(
    encoder, head, focus, should_differ
):
    records = generate_aspect_records(1)
    records[0]["tokens"][6] = records[0]["tokens"][1]  # both records share the list
    classifier, tokenizer = create_untrained_classifier(encoder, head, focus=focus)
    documents = [document.tokens for document in tokenizer(to_example_table(records))]
    first_logits, second_logits = classifier(classifier.collate(documents, "cpu")).logits
    assert ((first_logits - second_logits).abs().max() > 1e-4) == should_differ
