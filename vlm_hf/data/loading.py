"""What `data` names, whether raw files, a prepared folder or a pushed dataset, as prepared data."""

import logging
from dataclasses import replace
from pathlib import Path

from datasets import DatasetDict
from transformers import ProcessorMixin

from vlm_hf import sources
from vlm_hf.config import Config
from vlm_hf.data import hub
from vlm_hf.data.entries import Entry, entries
from vlm_hf.data.pipeline import Input, prepare
from vlm_hf.data.prepared import Prepared, is_prepared, open_prepared, require_images
from vlm_hf.data.signature import require_same_encoding
from vlm_hf.data.support import require_supported
from vlm_hf.errors import UserError
from vlm_hf.modeling.processors import context_length, load_processor, prompt_of
from vlm_hf.record import Source

log = logging.getLogger(__name__)


def load_prepared(path: str | Path, image_root: str | None = None, revision: str | None = None) -> DatasetDict:
    """The `train` and, if there is one, `validation` split of a prepared folder or a pushed dataset."""
    prepared = find_prepared(Source(str(path), "", image_root=image_root, revision=revision))
    prepared = prepared or open_prepared(path)  # which says what is amiss
    require_images(prepared)
    return prepared.splits


def find_prepared(source: Source, streaming: bool = False) -> Prepared | None:
    """The source as prepared data, or None if it is raw."""
    if is_prepared(source.path):
        return open_prepared(source.path, source.image_root)
    return hub.pull(source, streaming) if sources.is_hub_id(source.path) else None


def _inputs(config: Config) -> list[Input]:
    shared = {"format": config.format, **config.source_options}
    for_training = entries(config.data, shared | {"image_root": config.image_embeddings or config.image_root})
    inputs = [Input(entry, ready=find_prepared(entry.source, config.streaming)) for entry in for_training]
    shared = {key: value for key, value in shared.items() if key != "split" or not config.data}
    held_out = entries(config.eval_data, shared | {"image_root": config.image_embeddings or config.eval_image_root})
    for item in inputs if not held_out else ():
        published = None if item.ready else sources.published_validation(item.entry.source)
        if published:
            held_out.append(Entry(published, None))
        elif not item.ready:  # prepared data keeps the split that it has
            item.fraction = config.val_fraction
    inputs += [Input(replace(entry, share=None), True, ready=find_prepared(entry.source)) for entry in held_out]
    return inputs


def load_data(config: Config, folder: Path | None = None) -> tuple[ProcessorMixin, Prepared]:
    """The model's processor, and `data` and `eval_data` as it encodes them.

    `config` gains the `prompt` and `max_tiles` that it leaves open from prepared data or from an earlier run.
    """
    inputs = _inputs(config)
    for manifest in (item.ready.manifest for item in inputs if item.ready):
        config.max_tiles = config.max_tiles or manifest.max_tiles
        config.prompt = manifest.prompt if config.prompt is None else config.prompt
    processor = load_processor(config)
    require_supported(processor, str(config.model))
    config.prompt = prompt_of(config)
    for item in inputs:
        if item.ready:
            _require_usable(item.ready, item.entry.source.path, config, processor)
    first = inputs[0]
    if first.ready and len(inputs) == 1 and not (first.official or config.max_examples or folder):
        prepared = first.ready
    elif config.streaming:
        raise UserError(
            "streaming reads one dataset made by `vlm-hf push`, whole. Leave out other data and max_examples."
        )
    else:
        prepared = prepare(inputs, config, processor, context_length(config), folder)
    log.info(describe(prepared))
    return processor, prepared


def _require_usable(prepared: Prepared, name: str, config: Config, processor: ProcessorMixin) -> None:
    require_same_encoding(prepared, processor, name)
    require_images(prepared)
    if config.prompt != prepared.manifest.prompt:
        raise UserError(f"{name} was prepared with the prompt {prepared.manifest.prompt!r}. Leave out prompt.")
    if config.max_length and config.max_length < prepared.manifest.longest:
        raise UserError(
            f"{name} has examples of {prepared.manifest.longest:,} tokens. Prepare it with this max_length."
        )


def describe(prepared: Prepared) -> str:
    """What became of each source's examples."""
    lines = []
    for name, counts in prepared.report["sources"].items():
        notes = [f"{count:,} dropped ({reason})" for reason, count in counts["dropped"].items()]
        notes += [f"{counts[kind]:,} {kind}" for kind in ("cut", "trimmed") if counts[kind]]
        lines.append(", ".join([f"{name}: {counts['read']:,} read", f"{counts['kept']:,} kept", *notes]))
    lines.append("Examples: " + ", ".join(f"{count:,} {name}" for name, count in prepared.manifest.examples.items()))
    if any(counts["dropped"] for counts in prepared.report["sources"].values()):
        listing = prepared.folder / "dropped.jsonl"
        lines += [f"The dropped ones are listed in {listing}"] * listing.exists()
    return "\n".join(lines)
