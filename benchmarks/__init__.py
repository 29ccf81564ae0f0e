"""Side-by-side timings. Run them from the checkout, as `python -m benchmarks.NAME`."""
