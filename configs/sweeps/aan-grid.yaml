# The AAN paper's Table 3, plus concept dropout 0: 22 points on each of three datasets.
# Name your own directories with sweep.datasets=A,B, or one file with data.train=FILE.
model:
  freeze_encoder: true
  windows: 1  # the paper truncates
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
sweep:
  datasets: [data/newsroom, data/imdb, data/beauty]
  objective: accuracy
  space:
    model.encoder: [google-bert/bert-base-uncased, allenai/longformer-base-4096]
    model.head: [san, aan]
    model.concepts: [10, 20]
    model.concept_dropout: [0, 0.01, 0.02, 0.05, 0.1]
