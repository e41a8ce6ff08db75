target: {budget: 1e11}
base:
  model: {num_hidden_layers: 1}
  data: {kind: text, path: ../corpus/train.txt, validation: ../corpus/validation.txt}
  seq_len: 16
  batch_size: 8
  eval_tokens: 2048
  eval_every_frac: 0.25
design: {kind: ladder, params: [3k, 6k, 12k], tokens_per_param: [2, 4, 8]}
rules:
  lr: {value: 1e-2, params: {at: 5k, power: -0.35}}
execution: {workers: 0, keep: {weights: none, trunks: none}}
