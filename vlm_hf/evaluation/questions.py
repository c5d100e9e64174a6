"""Validation examples as questions with reference answers, and predictions in COCO's results format."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from datasets import Dataset

from vlm_hf.data.mixture import picture_names
from vlm_hf.data.prepared import column
from vlm_hf.errors import UserError
from vlm_hf.evaluation.metrics import score
from vlm_hf.files import write_json

METRICS_OF_TASK = {"caption": ("cider", "bleu4", "rouge_l"), "dialogue": ("exact_match", "rouge_l")}


@dataclass
class Question:
    """An image with all its captions, or a dialogue with its last answer."""

    id: str
    source: str
    task: str
    references: list[str] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # its examples in `dataset`
    dataset: Dataset | None = None

    def examples(self) -> list[dict]:
        assert self.dataset is not None
        return self.dataset.__getitems__(self.rows)


def pose(dataset: Dataset, max_examples: int | None = None) -> list[Question]:
    """The questions, by source and picture. A source stops at the first whole question that reaches `max_examples`."""
    columns = [column(dataset, name) for name in ("source", "task", "id", "record", "answer")]
    questions: dict[tuple, Question] = {}
    for row, (picture, source, task, id, record, answer) in enumerate(
        zip(picture_names(dataset), *columns, strict=True)
    ):
        key = (source, picture, task, record) if task == "caption" else (source, picture, task, id, row)
        question = questions.setdefault(key, Question(key[3], source, task, dataset=dataset))
        question.references.append(answer)
        question.rows.append(row)
    taken: Counter[str] = Counter()
    kept = []
    for _, question in sorted(questions.items()):
        if max_examples is None or taken[question.source] < max_examples:
            taken[question.source] += len(question.rows)
            kept.append(question)
    return kept


def grade(questions: Sequence[Question], answers: Sequence[str]) -> dict[str, float]:
    """Each metric over the questions that it applies to, and for each source if there are several."""
    pairs = defaultdict(list)
    several = len({question.source for question in questions}) > 1
    for question, answer in zip(questions, answers, strict=True):
        for metric in METRICS_OF_TASK[question.task]:
            for prefix in ["", f"{question.source}_"][: 1 + several]:
                pairs[prefix, metric].append((answer, question.references))
    return {
        prefix + metric: score([metric], [answer for answer, _ in items], [refs for _, refs in items])[metric]
        for (prefix, metric), items in sorted(pairs.items())
    }


def write_predictions(path: Path, questions: Sequence[Question], answers: Sequence[str]) -> None:
    several = len({question.source for question in questions}) > 1
    entries = []
    for question, answer in zip(questions, answers, strict=True):
        id = int(question.id) if question.id.isdecimal() and str(int(question.id)) == question.id else question.id
        entry = {"image_id": id, "caption": answer} if question.task == "caption" else {"id": id, "answer": answer}
        entries.append(entry | ({"source": question.source} if several else {}))
    write_json(path, entries)


def read_predictions(path: Path, questions: Iterable[Question]) -> tuple[list[Question], list[str]]:
    """The questions that the file answers, with its answers."""
    shape = 'a JSON list of {"image_id": ..., "caption": ...}, or of {"id": ..., "answer": ...} for dialogues'
    try:
        entries = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON ({error}). It must be {shape}.") from None
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{path} must be {shape}.")
    by_id = defaultdict(list)
    for question in questions:
        by_id[question.id].append(question)
    answered: dict[int, tuple[Question, str]] = {}
    for number, entry in enumerate(entries, start=1):
        answer = entry.get("caption", entry.get("answer")) if isinstance(entry, dict) else None
        if not isinstance(answer, str):
            raise UserError(f"{path}: entry {number} has no text. The file must be {shape}.")
        name = str(entry.get("image_id", entry.get("id")))
        matches = [question for question in by_id[name] if entry.get("source", question.source) == question.source]
        unanswered = [question for question in matches if id(question) not in answered]
        if not unanswered:
            fault = "is answered twice. Keep one" if matches else "is not in the data. Give the data that it is for"
            raise UserError(f"{path}: entry {number}, id {name}, {fault}.")
        answered[id(unanswered[0])] = unanswered[0], answer
    return [question for question, _ in answered.values()], [answer for _, answer in answered.values()]
