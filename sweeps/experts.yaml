# What are experts worth? Each token passes through 2, which are together as wide as the dense model's MLP.
target: {budget: 3e12, max_params_total: 500k}
recipe: muon_wsd
base:
  seq_len: 64
grid:
  model.num_experts: [1, 4, 16]
design:
  params: [11k, 20k, 35k, 70k]
  tokens: [200k, 400k, 800k]
