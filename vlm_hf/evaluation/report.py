"""What a run achieved, as a few lines and as a page."""

import math
from collections.abc import Sequence
from itertools import chain, groupby, zip_longest
from pathlib import Path
from typing import Any

from vlm_hf.data.show import thumbnails
from vlm_hf.evaluation.questions import Answer, Question
from vlm_hf.pages import render

CARDS = 12


def _headline(results: dict[str, float]) -> str:
    return (
        f"Trained on {results['train_examples_seen']:,} examples in {results['train_runtime']:,.0f} s "
        f"({results['train_examples_per_second']:,.1f} a second)."
    )


def _before_and_after(results: dict[str, float]) -> list[tuple[str, str, str]]:
    names = [key.removeprefix("eval_") for key in results if key.startswith("eval_")]
    before = {name: f"{results[key]:.3f}" for name in names if (key := f"baseline_{name}") in results}
    return [(name, before.get(name, ""), f"{results[f'eval_{name}']:.3f}") for name in names]


def summary(results: dict[str, float]) -> str:
    rows = _before_and_after(results)
    if any(before for _, before, _ in rows):
        rows.insert(0, ("held out", "before", "after"))
    width = max((len(name) for name, _, _ in rows), default=0)
    table = [f"{name:<{width}}  {before:>7}  {after:>7}" for name, before, after in rows]
    return "\n".join(([_headline(results)] if "train_runtime" in results else []) + table)


def write_report(
    path: Path,
    results: dict[str, float],
    history: list[dict[str, float]],
    questions: Sequence[Question],
    answers: dict[str, list[Answer]],
    settings: dict[str, Any],
) -> None:
    by_source = [list(numbers) for _, numbers in groupby(range(len(questions)), lambda n: questions[n].source)]
    spread = [numbers[:: -(-len(numbers) // CARDS)] for numbers in by_source]  # neighbours show the same picture
    shown = [number for number in chain(*zip_longest(*spread)) if number is not None][:CARDS]
    cards = []
    for number in shown:
        question, [example, *_] = questions[number], questions[number].examples()
        texts = [("asked", example["question"])] if question.task != "caption" else []
        for label, prefix in (("before", "baseline"), ("after", "eval")):
            texts += [(label, answers[prefix][number].text)] if answers.get(prefix) else []
        images = thumbnails(example)
        if example["masks"] and answers.get("eval"):
            images = [*thumbnails(example, [mask for _, mask in answers["eval"][number].masks]), *images]
            texts.insert(0, ("masks", "the model's, then the true ones"))
        texts += [("reference", reference) for reference in question.references[:1] if reference]
        cards.append({"images": images, "texts": texts})
    page = render(
        "report.html",
        title=f"Run {path.parent.name}",
        headline=_headline(results),
        metrics=_before_and_after(results),
        losses=[(entry["step"], entry["loss"]) for entry in history if math.isfinite(entry.get("loss", math.nan))],
        cards=cards,
        settings=settings,
    )
    path.write_text(page, encoding="utf-8")
