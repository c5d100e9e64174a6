"""`eval` from its settings to the files in its output_dir."""

from pathlib import Path

from vlm_hf.config import Config
from vlm_hf.console import is_first_rank
from vlm_hf.evaluation.file_scoring import graded_file
from vlm_hf.evaluation.metric_choice import chosen_metrics
from vlm_hf.evaluation.predictions import write_lines, write_predictions, write_scored_lines
from vlm_hf.files import COCO_RESULTS, PREDICTION_LINES, REPORT_PAGE, RESULTS, require_results_folder, write_json
from vlm_hf.own_files import OwnFiles
from vlm_hf.reports.run_report import write_report

OWN_LIST = ".vlm_hf_eval.json"  # see `OwnFiles`
SHOWN_KEYS = ("model", "eval_data", "metrics", "prompt", "system", "max_new_tokens", "temperature")


def run_evaluation(config: Config, predictions: Path | None = None) -> dict[str, float]:
    """Score `model`, or else a file of predictions, on `eval_data`. Returns the results, named as a run's are."""
    chosen_metrics(config)  # a bad name is refused before any work
    folder = Path(config.output_dir).expanduser().absolute() if config.output_dir else None
    names = _free_names(folder, predictions) if folder else []
    if predictions:
        graded = graded_file(predictions, config)
    else:
        from vlm_hf.evaluation.model_scoring import graded_model  # here, since a file is scored without torch

        graded = graded_model(config)
    results = {f"eval_{name}": value for name, value in graded.scores.items()}
    if folder is None or not is_first_rank():
        return results
    settings = {key: value for key, value in config.flat().items() if key in SHOWN_KEYS}
    if predictions:
        del settings["model"]
        settings["predictions"] = str(predictions)
    with OwnFiles(folder, OWN_LIST).adding() as draft:
        write_json(draft / RESULTS, results)
        if predictions and PREDICTION_LINES in names:
            write_scored_lines(draft / PREDICTION_LINES, graded)
        if graded.predictions and not predictions:
            write_lines(draft / PREDICTION_LINES, graded.items, graded.predictions)
            write_predictions(draft / COCO_RESULTS, graded.items, graded.predictions)
        answers = {"eval": graded.predictions}
        write_report(draft / REPORT_PAGE, results, [], graded.items, answers, settings, folder.name, kind="Evaluation")
    return results


def _free_names(folder: Path, predictions: Path | None) -> list[str]:
    """Give the files to write. Refuse, before the work is done, a folder where they would replace others' files."""
    require_results_folder(folder)
    names = [RESULTS, REPORT_PAGE]
    if not predictions:
        names += [PREDICTION_LINES, COCO_RESULTS]
    elif predictions.resolve() != (folder / PREDICTION_LINES).resolve():  # the file that is scored stays as it is
        names.append(PREDICTION_LINES)
    OwnFiles(folder, OWN_LIST).require_free(*names)
    return names
