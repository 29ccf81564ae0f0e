"""Datasets, images, batching, metrics and the on-disk cache."""
