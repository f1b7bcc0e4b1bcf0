# The AAN paper's model and learning rate: a frozen BERT-base with ten concepts. With one learning
# rate for the whole head, expect more overlap between concepts than with raysuite's defaults.
model:
  encoder: google-bert/bert-base-uncased
  freeze_encoder: true
  windows: 1  # the paper truncates
  concepts: 10
  concept_dropout: 0.02
train:
  head_lr: 2.0e-4
  concept_lr: 2.0e-4
  diversity_weight: 1.0
  weight_decay: 0.0
audit:
  method: attention
  unit: piece
  sum_over: heaviest
  gamma: 1000
