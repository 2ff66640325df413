"""Plain Hugging Face classifiers: building, saving, and reaching their head."""
