"""What is being trained: a model, its data, its loss, its scores and its cost."""
