base:
  model: {hidden_size: 8, num_hidden_layers: 1, head_dim: 8}
  data: {kind: text, path: ../corpus/train.txt, validation: ../corpus/validation.txt}
  optimizer: {eps_root: 0, lr_scheduler: {kind: warmup_stable_decay, peak_value: 1e-2, warmup_steps: 2, decay_frac: 0.25}}
  seq_len: 16
  batch_size: 8
  steps: 20
  eval_tokens: 512
