"""Next-token prediction with a transformer."""
