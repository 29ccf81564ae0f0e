"""Device selection, process-wide settings and multi-process launch."""
