# A few minutes on a CPU, on made-up data: see synthesise() in data.py.
model:
  d_model: 32
  n_heads: 2
  num_layers: 6
  d_ff: 64
  dropout: 0.1
  attention_type: [standard, flash, logsparse]

training: # AdamW, on a cosine schedule
  batch_size: 4
  gradient_accumulation_steps: 2
  learning_rate: 0.002
  max_seq_len: 512
  epochs: 1
  mixed_precision: bf16
  compiler: aot_eager # needs no C++ compiler; inductor is the default

data:
  synthetic: { train: 480, val: 200 }
  vocab_size: 200
