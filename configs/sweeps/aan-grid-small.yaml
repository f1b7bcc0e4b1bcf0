# aan-grid.yaml for two cores: small encoders, default learning rates and 14 points.
# Add data.train.
model:
  freeze_encoder: true
  windows: 1  # the paper truncates
sweep:
  objective: coherence
  constraint: accuracy
  space:
    model.encoder: [google/bert_uncased_L-2_H-128_A-2, sentence-transformers/all-MiniLM-L6-v2]
    model.head: [san, aan]
    model.concepts: [10, 20]
    model.concept_dropout: [0, 0.02, 0.1]
