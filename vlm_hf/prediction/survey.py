"""A first pass over the queries of a file, which opens no image."""

import heapq
import json
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

import xxhash

from vlm_hf.batching.sequences import answer_spans
from vlm_hf.data.encoding import Encoder
from vlm_hf.evaluation.items import EvalItem
from vlm_hf.inference.loading import ANSWER_TOKENS, answer_limit
from vlm_hf.prediction.queries import Query
from vlm_hf.record import Message, Thread

LONGEST_KEPT = 1000  # of the answers with the most characters, among which the one with the most tokens is looked for
QUESTION = Message("user", ("Q",))


class Survey:
    """Counts the lines to write, hashes the data, and finds the longest answers.

    It also finds the queries that are one prediction though they lie in several rows, as an image's captions may.
    """

    def __init__(self, queries: Iterable[Query]) -> None:
        self.lines = 0
        self.sources: set[str] = set()
        self.first_of_kind: dict[Hashable, EvalItem] = {}  # by which the metrics are checked against the whole file
        self._content = xxhash.xxh3_64()
        self._all_answered = True
        self._longest: list[Thread] = []  # raw answers, each after a short question
        self._longest_labels: Sequence[int] = []  # of prepared data
        self._repeats: set[int] = set()  # the numbers of the queries that join an earlier one
        self._more_references: dict[int, list[str]] = defaultdict(list)  # by the number of the one that they join
        firsts: dict[int, int] = {}
        for number, query in enumerate(queries):
            self._hash(query)
            self._note_answers(query)
            item = query.item
            self.sources.add(item.source)
            if not query.error:
                self.first_of_kind.setdefault(_kind(item), item)
            first = number
            if item.subject is not None and item.references:
                first = firsts.setdefault(hash((item.source, item.task, item.subject)), number)
            if first == number:
                self.lines += 1
            else:
                self._repeats.add(number)
                self._more_references[first] += item.references

    @property
    def content(self) -> str:
        return self._content.hexdigest()

    def joined(self, queries: Iterable[Query]) -> Iterator[Query]:
        """Given the same queries again, yield one for each line."""
        for number, query in enumerate(queries):
            if number not in self._repeats:
                query.item.references += self._more_references.get(number, [])
                yield query

    def answer_limit(self, encoder: Encoder) -> int:
        """Give the default of `max_new_tokens`. It follows the references, as in `eval`, if all rows have one."""
        if not self._all_answered:
            return ANSWER_TOKENS
        encoded = encoder.encode(self._longest, [[] for _ in self._longest])
        labels = [each.labels.tolist() for each in encoded if each]
        if self._longest_labels:
            labels.append(self._longest_labels)
        return answer_limit(labels) if labels else ANSWER_TOKENS

    def _hash(self, query: Query) -> None:
        item = query.item
        # An image counts by its size and not by its date, which changes when it is copied to another node.
        sizes = [os.path.getsize(path) for path in item.images if os.path.isfile(path)]
        asked = query.record.threads if query.record else (query.example or {}).get("input_ids")
        self._content.update(ascii([item.id, item.images, sizes, item.references, asked, query.error]).encode())

    def _note_answers(self, query: Query) -> None:
        if not query.is_answered and not query.error:
            self._all_answered = False
        elif query.example:
            self._longest_labels = max(self._longest_labels, query.example["labels"], key=_answer_length)
        elif query.record:
            [thread] = query.record.threads
            if thread.objects is not None:  # whose answer is written only once the image has been opened
                self._all_answered = False
            others = query.item.references if len(query.item.rows) > 1 else []
            for answer in [thread.messages[-1], *(Message("assistant", (text,)) for text in others)]:
                self._longest.append(replace(thread, messages=[QUESTION, answer]))
            if len(self._longest) > 2 * LONGEST_KEPT:
                self._longest = heapq.nlargest(LONGEST_KEPT, self._longest, key=_answer_characters)


def _kind(item: EvalItem) -> Hashable:
    column_names = frozenset(json.loads(item.columns or "{}"))
    return item.source, item.task, bool(item.references), column_names


def _answer_length(labels: Sequence[int]) -> int:
    return max((span.stop - span.start for span in answer_spans(labels)[-1:]), default=0)


def _answer_characters(thread: Thread) -> int:
    answer = thread.messages[-1]
    return len(answer.text) + len(answer.reasoning) + len(str(answer.tool_calls))
