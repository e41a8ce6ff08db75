base:
  model: {hidden_size: 8, num_hidden_layers: 1, head_dim: 8}
  data: {kind: text, path: ../corpus/train.txt, validation: ../corpus/validation.txt}
  optimizer: {lr_scheduler: {kind: warmup_decay, peak_value: 0.01}}
  seq_len: 16
  batch_size: 8
  steps: 10
  init_from: {run: rc3e8ecdc012a5f2, step: 10, skip_tokens: 256}
  eval_tokens: 512
  eval_every_steps: 5
execution: {workers: 0, keep: {weights: none, trunks: none}}
