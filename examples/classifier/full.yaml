# Six layers at 4,096 tokens, for a GPU. Bring your own data: see data.py for its format.
model:
  d_model: 512
  n_heads: 8
  num_layers: 6
  d_ff: 2048
  dropout: 0.1
  attention_type: flash # standard | flash | logsparse, or a list of them

training: # AdamW, on a cosine schedule
  batch_size: 16
  gradient_accumulation_steps: 4
  learning_rate: 0.0001
  max_seq_len: 4096
  epochs: 10
  mixed_precision: bf16

data:
  train_path: train.jsonl # relative to this file
  val_path: val.jsonl
  vocab_size: 30000
