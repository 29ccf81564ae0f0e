"""VQA systems: the fusion model, pretrained baselines and controls."""
