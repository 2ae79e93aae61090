"""The diversifier, the intent and candidate models, quality metrics and model files."""
