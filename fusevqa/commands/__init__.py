"""The command-line interface. Each command parses its options before any heavy import."""
