"""The answers from before training, kept in the run's folder so that a resumed run's report can compare with them."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from vlm_hf.evaluation.predictions import read_lines, write_lines
from vlm_hf.own_files import OwnFiles
from vlm_hf.training.evaluating import EvaluatingTrainer
from vlm_hf.training.run_folder import BASELINE


class KeepBaseline(TrainerCallback):
    """Writes the baseline's predictions when they are made, and reads them back on a resume. For the first rank."""

    def __init__(self, trainer: EvaluatingTrainer, own: OwnFiles) -> None:
        self.trainer = trainer
        self.own = own

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step and self.own.files(BASELINE):
            self.trainer.predictions["baseline"] = read_lines(self.own.folder / BASELINE, self.trainer.eval_items)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        predictions = self.trainer.predictions.get("baseline")
        if predictions and not state.global_step:
            with self.own.adding() as draft:
                write_lines(draft / BASELINE, self.trainer.eval_items, predictions)
