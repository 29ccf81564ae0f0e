"""Top-k answers, choice scores and calibrated confidences, shared by all systems."""
