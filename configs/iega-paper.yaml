# The IEGA paper's model and hyperparameters, as docs/iega.md reconstructs them. To sum the loss
# over a batch instead of averaging it, multiply iega.weight by the number of annotated rows per
# batch: 0.32 if all 32 rows are annotated.
model:
  encoder: google-bert/bert-base-uncased
  head: spc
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
