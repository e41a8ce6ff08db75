"""Matplotlib figures from plain tables."""
