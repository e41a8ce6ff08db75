plugins: [squared_relu.py]
base:
  model: {hidden_size: 8, num_hidden_layers: 1, head_dim: 8}
  data: {kind: text, path: ../corpus/train.txt, validation: ../corpus/validation.txt}
  optimizer: {lr_scheduler: {kind: warmup_decay, peak_value: 0.01}}
  seq_len: 16
  batch_size: 8
  steps: 10
  eval_tokens: 512
variants:
  - {name: experts, model.num_experts: 4, benchmarks: {words: words.jsonl}}
  - name: a plug-in on a mixture
    model.kind: squared_relu
    data:
      kind: mixture
      sources:
        - {name: first, weight: 3, kind: text, path: ../corpus/train.txt}
        - {name: second, weight: 1, kind: text, path: ../corpus/validation.txt}
execution: {workers: 0, keep: {trunks: none}}
