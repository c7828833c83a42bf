"""Deep-embedded networks for PyTorch, on fused SIMD and CUDA kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from . import metrics as metrics
    from . import nn as nn
    from . import optim as optim
    from .analytics.explanation import explain as explain
    from .analytics.forecasting.forecaster import Forecaster as Forecaster
    from .analytics.loading import load as load
    from .analytics.tabular.estimators import Classifier as Classifier
    from .analytics.tabular.estimators import Regressor as Regressor
    from .analytics.tuning.search import tune as tune
    from .bandits import BetaBandit as BetaBandit
    from .bandits import ContextualBandit as ContextualBandit
    from .fusion import fuse as fuse
    from .fusion import unfuse as unfuse
    from .mc_dropout import sample as sample
    from .networks import DeepEmbeddedCNN as DeepEmbeddedCNN
    from .networks import DeepEmbeddedDNN as DeepEmbeddedDNN
    from .networks import DeepEmbeddedLSTM as DeepEmbeddedLSTM
    from .onnx_export import export_onnx as export_onnx
    from .serving import freeze as freeze
    from .training import History as History
    from .training import Stream as Stream
    from .training import Windows as Windows
    from .training import fit as fit
    from .training import predict as predict

# Names load on first use, so that the command line starts without importing torch.
_EXPORTS = {
    "nn": ["nn"],
    "optim": ["optim"],
    "metrics": ["metrics"],
    "analytics.tabular.estimators": ["Classifier", "Regressor"],
    "analytics.explanation": ["explain"],
    "analytics.forecasting.forecaster": ["Forecaster"],
    "analytics.loading": ["load"],
    "analytics.tuning.search": ["tune"],
    "bandits": ["BetaBandit", "ContextualBandit"],
    "onnx_export": ["export_onnx"],
    "fusion": ["fuse", "unfuse"],
    "networks": ["DeepEmbeddedCNN", "DeepEmbeddedDNN", "DeepEmbeddedLSTM"],
    "mc_dropout": ["sample"],
    "serving": ["freeze"],
    "training": ["History", "Stream", "Windows", "fit", "predict"],
}
_MODULE_NAMES = {name: module_name for module_name, names in _EXPORTS.items() for name in names}
# `import *` must work without the extra "analytics".
__all__ = [
    name
    for name, module_name in _MODULE_NAMES.items()
    if not module_name.startswith(("analytics", "metrics"))
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f".{_MODULE_NAMES[name]}", __name__)
    globals()[name] = module if name == _MODULE_NAMES[name] else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_MODULE_NAMES, "__version__"]
