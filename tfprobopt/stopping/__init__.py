"""Criteria for stopping without a validation set, each in a file or a folder of its own."""
