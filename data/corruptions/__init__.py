"""ImageNet-C image corruptions."""
