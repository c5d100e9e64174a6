"""The table of formats, and how one is chosen for a source."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel, ValidationError

from vlm_hf.errors import UserError, suggestion
from vlm_hf.record import Dropped, Record, Source
from vlm_hf.sources.captions import CocoOptions, TableOptions, is_table, read_coco, read_table
from vlm_hf.sources.conversations import ConversationOptions, read_conversations
from vlm_hf.sources.images import ImageNames
from vlm_hf.sources.oasst import OasstOptions, read_oasst
from vlm_hf.sources.rows import Row


@dataclass(frozen=True)
class Format:
    read: Callable[[Iterator[Row], ImageNames, Any], Iterator[Record | Dropped]]
    options: type[BaseModel]
    fits: Callable[[Collection[str], Mapping[str, Any]], bool]  # from a record's keys and the options as given
    needs: str  # the same in words


FORMATS = {
    "coco_captions": Format(
        read_coco,
        CocoOptions,
        lambda keys, _: "images" in keys and "annotations" in keys,
        "`images` and `annotations`",
    ),
    "caption_table": Format(
        read_table,
        TableOptions,
        is_table,
        "a header or keys such as `image` and `caption` (for other names set `image_column` and `caption_column`)",
    ),
    "llava": Format(
        partial(read_conversations, "conversations"),
        ConversationOptions,
        lambda keys, _: "conversations" in keys,
        "`conversations`",
    ),
    "messages": Format(
        partial(read_conversations, "messages"),
        ConversationOptions,
        lambda keys, _: "messages" in keys,
        "`messages`",
    ),
    "oasst": Format(
        read_oasst,
        OasstOptions,
        lambda keys, _: "message_id" in keys or "message_tree_id" in keys,
        "`message_id` or `message_tree_id`",
    ),
}


def candidates(source: Source) -> list[str]:
    """The formats that the source's settings allow, before any data is read."""
    if source.format and source.format not in FORMATS:
        hint = suggestion(source.format, FORMATS)
        raise UserError(f"unknown format {source.format!r}.{hint} The formats are {', '.join(FORMATS)}.")
    names = [source.format] if source.format else list(FORMATS)
    _refuse_unknown_options(source, names)
    return names


def choose(source: Source, head: list[Row]) -> tuple[Format, BaseModel]:
    """The format that the first records fit, with its options checked."""
    if not head:
        raise UserError("it holds no records. Check that it was written or fetched in full.")
    keys = list(dict.fromkeys(key for row in head for key in row.fields))
    if not keys and head[0].problem:
        raise UserError(f"no record can be read. At {head[0].place}: {head[0].problem.detail}.")
    allowed = candidates(source)
    # Naming a column says that this is a table, and the table's reader can say best which column is missing.
    if source.options.keys() & TableOptions.model_fields.keys():
        fitting = ["caption_table"]
    else:
        fitting = [name for name in allowed if any(FORMATS[name].fits(row.fields, source.options) for row in head)]
    if not fitting:
        needs = "; ".join(f"{name} needs {FORMATS[name].needs}" for name in allowed)
        raise UserError(f"its keys {[key[:60] for key in keys[:30]]} fit no format: {needs}.")
    if len(fitting) > 1:
        raise UserError(f"its keys fit {' and '.join(fitting)}. Set `format` to one of them.")
    _refuse_unknown_options(source, fitting)
    chosen = FORMATS[fitting[0]]
    try:
        return chosen, chosen.options.model_validate(source.options)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"the option `{first['loc'][0]}` cannot be {first['input']!r}. {first['msg']}.") from None


def _refuse_unknown_options(source: Source, names: list[str]) -> None:
    known = dict.fromkeys(option for name in names for option in FORMATS[name].options.model_fields)
    for option in map(str, source.options):
        if option not in known:
            raise UserError(
                f"unknown option {option!r}.{suggestion(option, known)} "
                f"The options of {', '.join(names)}: {', '.join(known) or 'none'}."
            )
