# Five sizes by five lengths, on the bytes of Python's standard library.
base:
  model: {num_hidden_layers: 2, head_dim: 8}
  data: {kind: python_source}
  optimizer:
    beta2: 0.98
    eps_root: 0
    lr_scheduler: {kind: warmup_stable_decay, warmup_steps: 50, decay_frac: 0.2}
  seq_len: 64
  batch_size: 16
grid:
  tokens: [256k, 512k, 1024k, 2048k, 4096k]
variants:  # the rate is 1e-2 · (32 / width)^1.3
  - {name: width 16, model.hidden_size: 16, optimizer.lr_scheduler.peak_value: 2.5e-2}
  - {name: width 24, model.hidden_size: 24, optimizer.lr_scheduler.peak_value: 1.45e-2}
  - {name: width 32, model.hidden_size: 32, optimizer.lr_scheduler.peak_value: 1e-2}
  - {name: width 48, model.hidden_size: 48, optimizer.lr_scheduler.peak_value: 5.9e-3}
  - {name: width 64, model.hidden_size: 64, optimizer.lr_scheduler.peak_value: 4.1e-3}
