"""One module per benchmark, and the registry behind `--data.name`."""
