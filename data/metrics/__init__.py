"""Answer post-processing and accuracy metrics."""
