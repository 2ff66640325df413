"""Training through the Hugging Face Trainer."""
