"""The experiments: comparisons of losses, similarity ranking and fair scoring."""
