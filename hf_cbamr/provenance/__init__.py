"""Which rows a model has met, and which rows may therefore set or test its thresholds."""
