"""Flax NNX modules.

An array's name ends with its shape: B batch, T sequence, D width, H heads, G key-value heads, K head size,
F the MLP's width, V vocabulary, L layers.
"""
