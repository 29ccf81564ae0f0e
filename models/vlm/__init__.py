"""Pretrained vision-language models, which answer questions or generate captions."""

from fusevqa.models.vlm.system import DirectVlm

__all__ = ["DirectVlm"]
