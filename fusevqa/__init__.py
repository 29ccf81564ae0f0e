"""A trainable baseline for visual question answering, and one evaluator for every system."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# Public names are imported on first access, so `import fusevqa` loads no third-party library.
# Add a new name to both branches: type checkers read the first and the interpreter the second.
if TYPE_CHECKING:
    from fusevqa.api.evaluation import evaluate as evaluate
    from fusevqa.api.export import export as export
    from fusevqa.api.inference import load as load
    from fusevqa.api.prediction import predict as predict
    from fusevqa.errors import InputError as InputError
    from fusevqa.evaluation.metric import VQAAccuracy as VQAAccuracy
    from fusevqa.evaluation.system import Answer as Answer
    from fusevqa.evaluation.system import Context as Context
    from fusevqa.evaluation.system import System as System
    from fusevqa.models.fusion.fusions.grounded import GroundedFusion as GroundedFusion
    from fusevqa.models.fusion.model import FusionModel as FusionModel
    from fusevqa.models.fusion.tensors import Padded as Padded
    from fusevqa.models.fusion.tensors import Prefix as Prefix
    from fusevqa.training.modules import FusionModule as FusionModule
else:
    _QUALIFIED_NAMES = (
        "fusevqa.api.evaluation.evaluate",
        "fusevqa.api.export.export",
        "fusevqa.api.inference.load",
        "fusevqa.api.prediction.predict",
        "fusevqa.errors.InputError",
        "fusevqa.evaluation.system.Answer",
        "fusevqa.evaluation.metric.VQAAccuracy",
        "fusevqa.evaluation.system.Context",
        "fusevqa.evaluation.system.System",
        "fusevqa.models.fusion.fusions.grounded.GroundedFusion",
        "fusevqa.models.fusion.model.FusionModel",
        "fusevqa.training.modules.FusionModule",
        "fusevqa.models.fusion.tensors.Padded",
        "fusevqa.models.fusion.tensors.Prefix",
    )
    _MODULE_BY_NAME = {
        name: module for module, name in (path.rsplit(".", 1) for path in _QUALIFIED_NAMES)
    }
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'fusevqa' has no attribute {name!r}")
        return getattr(import_module(_MODULE_BY_NAME[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
