"""Locate, download and parse data files: CSV, JSON, Parquet, archives and hub datasets."""
