"""The rows of any source as queries, and a window of queries as examples that a model can answer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from vlm_hf import sources
from vlm_hf.batching.sequences import Example
from vlm_hf.data import usable
from vlm_hf.data.encoding import Encoded, Encoder
from vlm_hf.data.inputs import Input
from vlm_hf.data.prepared import Prepared
from vlm_hf.errors import UserError
from vlm_hf.evaluation.items import EvalItem, record_items
from vlm_hf.families import Family
from vlm_hf.inference.prediction import Prediction
from vlm_hf.media.clips import is_clip
from vlm_hf.media.detections import BoxAnswer
from vlm_hf.modeling.grounded import knows_geometry
from vlm_hf.prediction.wording import PLACEHOLDER, Asking, is_bare_image
from vlm_hf.record import Dropped, MediaKind, ReadReport, Record, Source, Thread
from vlm_hf.tasks import TASKS, first_question, shown_question

NEEDS_GROUNDING = (
    "Boxes and masks need an image, and a model that was trained with recipes/ground.py. "
    "For a COCO file's boxes as text, set task to detect."
)


@dataclass(slots=True)
class Query:
    """One thing to predict. It gets an `example` and then a `prediction`, or else an `error`."""

    item: EvalItem
    record: Record | None = None  # of a raw source, with one thread: the query as the model is asked it
    is_answered: bool = False  # the source gives an answer
    example: Example | None = None
    prediction: Prediction | None = None
    error: str = ""

    @property
    def is_done(self) -> bool:
        return bool(self.error) or self.prediction is not None

    def item_as_seen(self) -> EvalItem:
        """Give the item with the media of its example: files that can be opened, and a clip's chosen frames."""
        assert self.example is not None
        return replace(self.item, images=self.example["images"], image_sizes=self.example["image_sizes"])


def read_queries(item: Input, asking: Asking, report: ReadReport) -> Iterator[Query]:
    """Yield the queries of a source in its order, without opening an image."""
    limit = asking.config.max_examples
    if item.prepared:
        yield from islice(_prepared_queries(item.prepared), limit)
        return
    source = item.source
    for row in _first_examples(sources.read(source, report, unanswered=True), limit):
        if isinstance(row, Record):
            yield from _record_queries(row, source, asking)
        elif row.reason != "other_split":
            yield Query(EvalItem(row.id, source.name, "dialogue"), error=row.detail or row.reason)


def _prepared_queries(prepared: Prepared) -> Iterator[Query]:
    for example in prepared.split_to_evaluate:
        item = EvalItem.of_example(example)
        yield Query(item, is_answered=bool(item.references or example["masks"]), example=example)


def _first_examples(rows: Iterator[Record | Dropped], limit: int | None) -> Iterator[Record | Dropped]:
    """Stop after `limit` examples, of which a record has one in each thread."""
    if limit is None:
        yield from rows
        return
    for row in rows:
        if isinstance(row, Record):
            row.threads = row.threads[:limit]
        limit -= len(row.threads) if isinstance(row, Record) else 1
        yield row
        if not limit:
            return


def _record_queries(record: Record, source: Source, asking: Asking) -> Iterator[Query]:
    starts_with_image = bool(record.media) and record.media[0].kind is MediaKind.IMAGE
    for item in record_items(record, source, asking.caption_prompt):
        thread = record.threads[item.rows[0]]
        asked = asking.worded(thread, source)
        if thread.task == "caption":  # whose words may be the run's or the request's
            item.question = shown_question(asked, asked)
        if TASKS[asked.task].has_geometry and not starts_with_image:
            raise UserError(NEEDS_GROUNDING)
        if is_bare_image(thread) and not record.media and not asking.config.prompt:
            yield Query(item, error="it has neither an image nor a question")
        else:
            yield Query(item, replace(record, threads=[replace(asked, masks=(), rejected=())]), thread.is_answered)


def next_window(queries: Iterator[Query], size: int, encoder: Encoder, asking: Asking, scratch: Path) -> list[Query]:
    """Take up to `size` queries, and give each an example or an error. Embedded images become files in `scratch`."""
    checker = usable.ExampleChecker.of(asking.config, encoder.processor, scratch)
    window = []
    raw = []
    examples: list[usable.Example | Dropped] = []
    for query in islice(queries, size):
        window.append(query)
        if query.record is None:
            continue
        try:
            examples += checker.examples_of(query.record)
            raw.append(query)
        except UserError as error:  # a video, for a model that takes none
            query.error = str(error)
        query.record = None  # which may hold an image's bytes
    is_grounded = knows_geometry(encoder.processor.tokenizer)
    for query, outcome in zip(raw, checker.check(examples), strict=True):
        if isinstance(outcome, Dropped):
            query.error = outcome.detail
            continue
        if TASKS[outcome.thread.task].has_geometry and not is_grounded:
            raise UserError(NEEDS_GROUNDING)
        if outcome.thread.objects is not None and encoder.family.crops_images:
            raise UserError("This model crops away the sides of an image, where boxes may lie. Set pad_images.")
        try:
            encoded = _encoded(outcome, query.is_answered, encoder)
        except UserError as error:
            query.error = str(error)
            continue
        tokens = {"input_ids": encoded.input_ids, "labels": encoded.labels}
        query.example = {**outcome.media_columns(), **tokens, "question": first_question(outcome.thread)}
        if outcome.thread.objects is not None:
            query.item = _as_written(query, outcome)
        if outcome.thread.objects is not None or asking.writes_boxes:
            query.item.objects = _box_answer(outcome, query.is_answered, encoder.family)
    return window


def _as_written(query: Query, example: usable.Usable) -> EvalItem:
    """Give a query's item the question and the answer with their boxes, which depend on the model and the image."""
    item = query.item
    [written] = record_items(replace(example.record, threads=[example.thread]), Source("", item.source), "")
    references = written.references if query.is_answered else []
    return replace(item, question=written.question, prompt_messages=written.prompt_messages, references=references)


def _box_answer(example: usable.Usable, is_answered: bool, family: Family) -> BoxAnswer | None:
    """Say how the boxes in an answer are read. Unless the data says otherwise, they are on the first image."""
    if example.objects:
        return example.objects if is_answered else replace(example.objects, true=None)
    if not example.sizes or is_clip(example.sizes[0]):
        return None
    width, height = example.sizes[0]
    return BoxAnswer(family.box_frame((width, height)))


def _encoded(example: usable.Usable, is_answered: bool, encoder: Encoder) -> Encoded:
    """Encode a thread whole: with its own answer, as `eval` does, or else with a stand-in. It is never cut."""
    thread = example.thread
    attempts = [thread] if is_answered else []
    for attempt in [*attempts, _with_stand_in(thread, encoder)]:
        [encoded] = encoder.encode([attempt], [example.sizes])
        if encoded and encoded.messages == len(thread.messages):
            return encoded
    raise UserError(
        "The prompt and its images do not fit in the model's context, or in max_length. Shorten the prompt."
    )


def _with_stand_in(thread: Thread, encoder: Encoder) -> Thread:
    answer = PLACEHOLDER if thread.bare else encoder.template.stand_in_answer
    return replace(thread, messages=[*thread.messages[:-1], answer])
