"""The fusion model. Start reading at model.py."""
