"""The pieces that a recipe wires together."""

from vlm_hf.training.arguments import training_arguments
from vlm_hf.training.run import Run
from vlm_hf.training.trainer import Vis2SeqTrainer
from vlm_hf.training.tuning import load_model

__all__ = ["Run", "Vis2SeqTrainer", "load_model", "training_arguments"]
