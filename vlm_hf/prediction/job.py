"""`predict --data`: a line of predictions.jsonl for each row of a source, on one rank or several."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from tqdm import tqdm

from vlm_hf.config import Config
from vlm_hf.console import is_first_rank
from vlm_hf.data.inputs import Input, inputs_of
from vlm_hf.data.loading import format_and_columns, resolved_by_all, unused_keys
from vlm_hf.errors import UserError
from vlm_hf.evaluation.grading import score_examples
from vlm_hf.evaluation.metric_choice import Metrics, chosen_metrics
from vlm_hf.evaluation.predictions import error_line, prediction_line
from vlm_hf.inference.generation import WINDOW
from vlm_hf.inference.loading import load_generator
from vlm_hf.inference.prediction import Prediction
from vlm_hf.modeling.device import choose_device
from vlm_hf.modeling.model_version import model_version
from vlm_hf.modeling.run_file import RunFile, read_run_file
from vlm_hf.prediction.answering import answer_window, load_encoder, require_fitting, windows
from vlm_hf.prediction.output_folder import OutputFolder, Progress
from vlm_hf.prediction.queries import Query, read_queries
from vlm_hf.prediction.survey import Survey
from vlm_hf.prediction.wording import Asking, Grounding
from vlm_hf.record import ReadReport

log = logging.getLogger(__name__)

# These may change while a job is unfinished, or are compared by what they stand for.
FREE_KEYS = {
    *("output_dir", "overwrite", "per_device_eval_batch_size", "dataloader_num_workers", "disable_tqdm", "local_rank"),
    *("model", "eval_data", "eval_image_root", "bf16", "fp16", "use_cpu"),
}


def predict_file(config: Config, grounding: Grounding) -> str:
    """Answer `eval_data` into `output_dir`, or carry on doing so, and return a summary on the first rank."""
    job = _Job(config, grounding)
    with ExitStack() as stack:
        progress = job.open(stack)
        if progress.lines < job.survey.lines:
            job.run(progress)
        if not is_first_rank():
            return ""
        job.folder.finish()
        return _summary(job.folder.lines)


class _Job:
    def __init__(self, config: Config, grounding: Grounding) -> None:
        self.metrics = chosen_metrics(config)
        self.folder = OutputFolder(str(config.output_dir))
        self.inputs = inputs_of(config)
        _require_outside(self.folder.folder, self.inputs)
        config = resolved_by_all(config, self.inputs)
        self.config = config
        self.dtype = choose_device(config).dtype
        self.encoder = load_encoder(self.config)
        require_fitting(self.inputs, self.config, self.encoder)
        self.asking = Asking(config, read_run_file(config.model) or RunFile(), grounding)
        reports = [ReadReport() for _ in self.inputs]
        self.survey = Survey(self._queries(reports))
        for item, report in zip(self.inputs, reports, strict=True):
            if not item.prepared:
                log.info(_how_read(item, report))
            if report.unused:
                log.info("  " + unused_keys(report.unused, has_functions=bool(self.metrics.functions)))
        if not self.survey.lines:
            raise UserError("The data has no row to predict. Check `split`.")

    def open(self, stack: ExitStack) -> Progress:
        """Open the output folder on the first rank, and tell all ranks how far the job has come."""
        outcomes: list[Progress | UserError] = []
        if is_first_rank():
            try:
                outcomes.append(stack.enter_context(self.folder.opened(self._description(), self.config.overwrite)))
            except UserError as error:
                outcomes.append(error)
        [outcome] = gather_object(outcomes)
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def run(self, progress: Progress) -> None:
        if progress.lines:
            log.info(f"Carrying on after {progress.lines:,} of {self.survey.lines:,} lines.")
        limit = self.config.max_new_tokens or self.survey.answer_limit(self.encoder)
        generator = load_generator(self.config, self.encoder.processor)
        start = progress.lines - progress.lines % WINDOW
        queries = islice(self.survey.joined(self._queries([ReadReport() for _ in self.inputs])), start, None)
        writer = _Writer(self.folder, self.metrics, self.survey, progress.lines)
        is_shown = generator.sharding.show_progress and is_first_rank()
        with tqdm(total=self.survey.lines, desc="Predicting", unit=" rows", leave=False, disable=not is_shown) as bar:
            for window in windows(queries, self.encoder, self.asking):
                for number, query in enumerate(window, start):
                    query.prediction = progress.answers.get(number)
                bar.update(start + sum(query.is_done for query in window) - bar.n)
                writer.begin(window)
                for fresh in answer_window(generator, window, start, limit):
                    writer.add(window, start, fresh)
                    bar.update(len(fresh))
                writer.end(window, start)
                start += len(window)

    def _queries(self, reports: list[ReadReport]) -> Iterator[Query]:
        pairs = zip(self.inputs, reports, strict=True)
        return chain.from_iterable(read_queries(item, self.asking, report) for item, report in pairs)

    def _description(self) -> dict[str, Any]:
        """Give all that the lines depend on, as JSON values."""
        settings = {key: value for key, value in self.config.flat().items() if key not in FREE_KEYS}
        defaults = Config().flat()
        changed = {key: value for key, value in settings.items() if value != defaults.get(key)}
        contents = {"model": model_version(str(self.config.model)), "data": self.survey.content}
        return json.loads(json.dumps(changed | asdict(self.asking.grounding) | contents | {"dtype": str(self.dtype)}))


@dataclass
class _Writer:
    """Writes each line once all before it are written. On any rank but the first, it writes nothing."""

    folder: OutputFolder
    metrics: Metrics
    survey: Survey
    written: int  # lines
    is_fitted: bool = False  # the metrics have been checked against the data

    def begin(self, window: list[Query]) -> None:
        items = [query.item for query in window if not query.error]
        if items and not self.is_fitted:
            self.metrics = self.metrics.checked([*items, *self.survey.first_of_kind.values()])
            self.is_fitted = True

    def add(self, window: list[Query], start: int, fresh: dict[int, Prediction]) -> None:
        """Keep the window's new answers, and write the lines that they make ready."""
        if is_first_rank():
            self.folder.keep(fresh)
            self._write_ready(window, start)

    def end(self, window: list[Query], start: int) -> None:
        if is_first_rank():
            self._write_ready(window, start)
            self.folder.end_window()

    def _write_ready(self, window: list[Query], start: int) -> None:
        ready = list(takewhile(lambda query: query.is_done, window[self.written - start :]))
        answered = [(each.item_as_seen(), each.prediction) for each in ready if each.prediction and not each.error]
        score_examples([item for item, _ in answered], [prediction for _, prediction in answered], self.metrics)
        self.folder.write([self._line(query) for query in ready])
        self.written += len(ready)

    def _line(self, query: Query) -> str:
        item = query.item
        if query.error or query.prediction is None:
            return error_line(item.id, query.error, item.images, item.question)
        return prediction_line(item, query.prediction, with_source=len(self.survey.sources) > 1)


def _require_outside(folder: Path, inputs: list[Input]) -> None:
    for item in inputs:
        source = item.source.path
        if not item.prepared and os.path.isdir(source) and folder.resolve().is_relative_to(Path(source).resolve()):
            raise UserError(f"{folder} lies in {source}, so it would be read as data. Choose another output_dir.")


def _how_read(item: Input, report: ReadReport) -> str:
    notes = [format_and_columns(report.format, report.columns)]
    if item.source.split:
        notes.append(f"only the split {item.source.split} (`split` chooses another)")
    notes += [f"{count:,} rows of the split {split} left out" for split, count in report.other_splits.items()]
    return f"{item.source.name}: {', '.join(notes)}"


def _summary(path: Path) -> str:
    """Say what the whole file holds, and refuse one in which every row has an error."""
    answered = 0
    truncated = 0
    failed = 0
    first_error = ""
    with path.open("rb") as file:
        for entry in map(json.loads, file):
            if "error" in entry:
                failed += 1
                first_error = first_error or f"The first is id {entry['id']}: {entry['error']}"
            else:
                answered += 1
                truncated += bool(entry.get("truncated"))
    if not answered:
        raise UserError(f"No row could be used, as {path} lists. {first_error}\nMend them, and add --overwrite.")
    lines = [f"Answered {answered:,} of {answered + failed:,} rows in {path}"]
    if failed:
        lines.append(f"Lines with an error: {failed:,}. {first_error}")
    if truncated:
        lines.append(f"Answers that were cut off: {truncated:,}. Raise --max_new_tokens, if the context has room.")
    return "\n".join(lines)
