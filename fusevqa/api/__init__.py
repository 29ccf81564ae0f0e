"""The implementation shared by the Python API and the command-line interface."""
