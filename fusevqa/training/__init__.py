"""Training. Start with train.py, which lists the stages of a run in order."""
