"""Pretrained VQA models from the hub: BLIP-VQA and ViLT."""

from fusevqa.models.hub_vqa.blip import BlipVqa
from fusevqa.models.hub_vqa.vilt import ViltVqa

__all__ = ["BlipVqa", "ViltVqa"]
