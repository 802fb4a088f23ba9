"""What everything that users call costs, beside its fastest peer: `python -m benchmarks.speed`."""
