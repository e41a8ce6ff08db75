"""Frozen configs. Making them imports no JAX."""
