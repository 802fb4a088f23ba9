"""The line searches beside tuned and tuning-free optimizers: `python -m benchmarks.suite`."""
