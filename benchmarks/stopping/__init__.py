"""`EBStopping` beside a validation split: `python -m benchmarks.stopping`."""
