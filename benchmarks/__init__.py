"""Measurements of speed and training quality. Run them from the repository's root."""
