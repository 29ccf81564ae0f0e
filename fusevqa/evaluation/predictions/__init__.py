"""Read and write predictions files."""
