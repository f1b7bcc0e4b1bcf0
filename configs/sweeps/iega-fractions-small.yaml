# iega-fractions.yaml for two cores: a tiny encoder, default hyperparameters and 20 trials.
# Add data.train=FILE or sweep.datasets=A,B. R-GAT needs parses in the data, or spaCy.
model:
  encoder: google/bert_uncased_L-2_H-128_A-2
train:
  epochs: 4
sweep:
  seeds: 2
  objective: mrr
  constraint: accuracy
  tolerance: 0.01
  space:
    model.head: [spc, rgat]
    iega.fraction: [0, 0.1, 0.2, 0.5, 1]
