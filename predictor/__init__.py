"""Pure arithmetic: what fits, and how fast it should run. These names are public; see docs/predictor.md."""

from hbmtop.predictor.accelerators import find_accelerator
from hbmtop.predictor.models import find_model, model_from_config
from hbmtop.predictor.setup import Load, Setup
from hbmtop.predictor.throughput import Prediction, predict

__all__ = ["Load", "Prediction", "Setup", "find_accelerator", "find_model", "model_from_config", "predict"]
