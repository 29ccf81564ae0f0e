"""The zero-shot baseline: one model captions the image, and another answers from that text."""

from fusevqa.models.caption_then_answer.system import CaptionThenAnswer

__all__ = ["CaptionThenAnswer"]
