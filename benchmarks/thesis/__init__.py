"""The experiments of the thesis at reduced size: `python -m benchmarks.thesis`."""
