"""The folder of `predict --data`, from which a job that was killed carries on.

predictions.jsonl grows in the data's order. An answer that is ready before its turn waits in a journal.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from vlm_hf.errors import UserError
from vlm_hf.files import PREDICTION_LINES, locked, read_json, require_results_folder, write_json
from vlm_hf.inference.prediction import Prediction
from vlm_hf.own_files import OwnFiles

JOB = ".predict_job.json"  # what the lines were made from
JOURNAL = ".predict_journal.jsonl"
OWN_LIST = ".vlm_hf_predict.json"  # see `OwnFiles`


@dataclass(frozen=True)
class Progress:
    lines: int = 0  # that are written
    answers: dict[int, Prediction] = field(default_factory=dict)  # of the window under way, by their lines' numbers


class OutputFolder:
    def __init__(self, output_dir: str) -> None:
        self.folder = Path(output_dir).expanduser().absolute()
        self.lines = self.folder / PREDICTION_LINES
        self._own = OwnFiles(self.folder, OWN_LIST)

    @contextmanager
    def opened(self, job: Mapping[str, Any], overwrite: bool) -> Iterator[Progress]:
        """Lock the folder, and yield how far this job has come in it. Another job's lines are refused or replaced."""
        require_results_folder(self.folder)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.folder, wait=False))
            except BlockingIOError:
                raise UserError(f"Another process writes to {self.folder}. Choose another output_dir.") from None
            self._own.require_free(PREDICTION_LINES, JOB, JOURNAL)
            progress = self._progress() if (self.folder / JOB).exists() and not overwrite else Progress()
            if progress.lines or progress.answers:
                self._require_same(job)
            else:
                self._begin(job)
            yield progress

    def keep(self, answers: Mapping[int, Prediction]) -> None:
        _append(self.folder / JOURNAL, [json.dumps([number, asdict(each)]) + "\n" for number, each in answers.items()])

    def write(self, lines: Iterable[str]) -> None:
        _append(self.lines, lines)

    def end_window(self) -> None:
        """Forget the answers of a window whose lines are all written."""
        (self.folder / JOURNAL).unlink(missing_ok=True)

    def finish(self) -> None:
        self.end_window()
        self._own.settle(PREDICTION_LINES, JOB, JOURNAL)

    def _begin(self, job: Mapping[str, Any]) -> None:
        self._own.remove(PREDICTION_LINES, JOURNAL, JOB)
        self._own.claim(PREDICTION_LINES, JOB, JOURNAL)
        write_json(self.folder / JOB, job)

    def _require_same(self, job: Mapping[str, Any]) -> None:
        earlier = read_json(self.folder / JOB)
        changed = sorted(key for key in {*earlier, *job} if earlier.get(key) != job.get(key))
        if changed:
            raise UserError(
                f"{self.folder} holds the predictions of another job (changed: {', '.join(changed)}). "
                "Choose another output_dir, or replace them with --overwrite."
            )

    def _progress(self) -> Progress:
        answers = {}
        for line in _whole_lines(self.folder / JOURNAL):
            number, fields = json.loads(line)
            answers[number] = Prediction(**fields)
        return Progress(sum(1 for _ in _whole_lines(self.lines)), answers)


def _append(path: Path, lines: Iterable[str]) -> None:
    with path.open("a", encoding="utf-8", newline="") as file:
        file.writelines(lines)


def _whole_lines(path: Path) -> Iterator[bytes]:
    """Yield a file's lines, and remove a last one that a kill has cut short."""
    if not path.exists():
        return
    with path.open("r+b") as file:
        for line in file:
            if line.endswith(b"\n"):
                yield line
            else:
                file.truncate(file.tell() - len(line))
