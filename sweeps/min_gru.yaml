# Does a plug-in model scale better than the transformer? One ladder for each, with the same recipe.
plugins: [min_gru.py]
recipe: muon_wsd
base:
  seq_len: 64
grid:
  model.kind: [transformer, min_gru]
design:
  params: [11k, 20k, 35k, 70k]
  tokens: [100k, 200k, 400k]
