# For an encoder that does not fit a GPU beside its optimizer. Add model.encoder and data.train.
train:
  batch_tokens: 4096
deepspeed:
  zero_stage: 3
  activation_checkpointing: true
  offload_optimizer: true
