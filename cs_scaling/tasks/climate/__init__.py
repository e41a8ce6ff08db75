"""Emulating a climate model: ten years of emissions in, the last year's climate out."""
