"""What a command prints, and how it ends when something goes wrong."""

import errno
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from vlm_hf.errors import UserError

OUT_OF_MEMORY = (
    "Out of memory. Lower per_device_train_batch_size and raise gradient_accumulation_steps to match, "
    "or lower max_tiles, or set --gradient_checkpointing, or take a smaller model."
)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def command() -> Iterator[None]:
    """Print our own messages and the libraries' errors, and end a mendable fault without a traceback.

    VLM_HF_DEBUG=1 brings back the tracebacks and the libraries' warnings.
    """
    log = logging.getLogger("vlm_hf")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    if os.environ.get("VLM_HF_DEBUG"):
        yield
        return
    warnings.simplefilter("ignore")
    for name in ("TRANSFORMERS_VERBOSITY", "DATASETS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(name, "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TQDM_DELAY", "4")  # a library's bar appears only if its work takes a while
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)  # it sets its own level
    try:
        yield
    except KeyboardInterrupt:
        print("\nInterrupted. To carry on, run the same command, without --overwrite.", file=sys.stderr)
        raise SystemExit(130) from None
    except Exception as error:
        remedy = _remedy(error)
        if remedy is None:
            raise
        raise SystemExit(f"error: {remedy}") from None


def _remedy(error: BaseException) -> str | None:
    text = str(error)
    if isinstance(error, UserError):
        return text.rpartition(f"{type(error).__name__}: ")[2].strip()  # a DataLoader worker adds its traceback
    if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
        return OUT_OF_MEMORY
    # torch's and safetensors' writers report a full disk in their own words.
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    if full or "No space left on device" in text or "unexpected pos" in text:
        return "The disk is full. Free some space, or move output_dir or VLM_HF_CACHE, and run the command again."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path and its permissions."
    return _remedy(error.__cause__) if error.__cause__ else None
