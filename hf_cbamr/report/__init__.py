"""Results in words and pictures: the terminal, the report and the model card."""
