"""A scorer with its classes and thresholds: calibrating it, deciding with it, saving and loading it."""
