import pytest
from torch.nn import functional

from fusevqa.models.execution.cpu_kernels import apply_dropout


@pytest.fixture
def released_dropout_stream(monkeypatch):
    """Draw the backbones' dropout masks as 0.1.0 and 0.2.0 did, to compare with their weights."""

    def apply_released_dropout(values, p=0.5, training=True, inplace=False):
        return apply_dropout(values, p if training else 0)

    monkeypatch.setattr(functional, "dropout", apply_released_dropout)
