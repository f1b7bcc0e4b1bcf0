# The IEGA paper's fractions, models and datasets, with the settings of iega-paper.yaml: 240 trials.
# R-GAT needs parses in the data, or spaCy. Name your own directories with sweep.datasets=A,B.
model:
  encoder: google-bert/bert-base-uncased
train:
  epochs: 20
  batch_size: 32
  lr: 2.0e-5
  head_lr: 2.0e-5
  patience: 0
iega:
  loss: share
  weight: 0.01
  ramp: 0
  dropout: true
sweep:
  datasets: [data/lap14, data/res14, data/res15, data/res16]
  seeds: 3
  space:
    model.head: [spc, aen, lcf, rgat]
    iega.fraction: [0, 0.1, 0.2, 0.5, 1]
