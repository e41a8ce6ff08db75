base:
  model: {hidden_size: 16, num_hidden_layers: 1, head_dim: 8}
  data: {kind: text, path: ../../corpus/train.txt}
  seq_len: 16
  batch_size: 8
  steps: 20
variants:
  - name: defaults
  - name: trunk
    optimizer: {eps_root: 0, lr_scheduler: {kind: warmup_stable_decay, peak_value: 1e-2, warmup_steps: 2}}
    data.validation: ../../corpus/validation.txt
  - name: muon
    optimizer: {kind: muon}
    model: {parameterization: mup, base_hidden_size: 8, dtype: bfloat16, qk_norm: true}
    seed: 7
  - name: staged
    optimizer: {kind: anvil}
    seq_len: null
    batch_size: null
    steps: null
    stages: {base_steps: 20, stages: [{duration: 1, batch_tokens: 64, seq_len: 16, windows: [1, 2]}]}
  - {name: lion, optimizer: {kind: lion}, model.tie_word_embeddings: true}
  - {name: adafactor, optimizer: {kind: adafactor, min_dim_size_to_factor: 8}, mask_documents: true}
  - name: grouped
    optimizer:
      kind: grouped
      groups:
        - {name: tables, roles: [embedding, head], optimizer: {kind: adamw, update_every: 2}}
        - name: rest
          optimizer: {kind: sgd, momentum: 0.9, lr_scheduler: {kind: inverse_sqrt}}
  - name: token store
    data: {kind: tokens, path: ../format_1/tokens}
  - name: mixture
    data:
      kind: mixture
      sources:
        - {data: {kind: text, path: ../../corpus/train.txt}, weight: 3}
        - {data: {kind: text, path: ../../corpus/validation.txt}}
  - name: capped bpe
    data:
      path: [../../corpus/train.txt, ../../corpus/validation.txt]
      tokenizer: {kind: bpe, vocab_size: 300}
      unique_tokens: 10k
  - name: token file
    data: {kind: tokens, path: ../../corpus/train.txt, dtype: uint8, vocab_size: 256, end_of_text: 10}
