"""Finding and loading weights: a pretrained model, or a run of ours, which may be an adapter on another model.

A model's name is a folder, a Hub id, or a Hub id with a revision: `org/model@COMMIT`.
"""

import gc
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, is_offline_mode, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from huggingface_hub.utils import HFValidationError
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from vlm_hf import private
from vlm_hf.errors import UserError, causes
from vlm_hf.files import RUN_FILE
from vlm_hf.hub import HubError, hub_errors
from vlm_hf.modeling.adapters import PIN_FILE, BasePin, folder_content, plain_name
from vlm_hf.modeling.grounded import GROUNDED, is_grounded
from vlm_hf.modeling.rounding import mark_updated, round_stochastically, updated_weights
from vlm_hf.modeling.zero3 import read_either_layout

BASE = "base"  # the folder in a run that holds the model it started from, if that exists nowhere else
BASE_MARK = re.compile(r"\.[0-9a-f]{32}")  # an empty file in that folder, named after the run's id
CHECKPOINT = re.compile(r"checkpoint-(\d+)")
SAFETENSORS_TYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
STORED_GROUP = 2**28  # how many numbers `stored_weights` holds at once: 1 GiB in fp32
MODEL_FILES = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|((adapter|generation|(pre)?processor|tokenizer)_)?config\.json"
    rf"|tokenizer\.(json|model)|chat_template\.jinja|qformer_tokenizer|{re.escape(RUN_FILE)}|{re.escape(PIN_FILE)}"
)


@contextmanager
def model_errors(name: str) -> Iterator[None]:
    """Turn the ways in which loading `name` can fail into a UserError that says which it was."""
    try:
        with hub_errors(name):
            yield
    except HubError as error:
        raise UserError(f"{name} is not a folder, and does not load from the Hub.\n{error}") from error
    except ImportError as error:
        raise UserError(f"{name} needs a package that is not installed: {str(error).strip()}") from error
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None):  # a full disk or a missing permission, which is no fault of the model
            raise
        if any(isinstance(cause, HFValidationError) for cause in causes(error)):
            raise UserError(f"{name} is not a folder, nor a model's id on the Hub. Check the path.") from error
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        hint = " If it is a run, let it finish." if os.path.isdir(name) else ""
        raise UserError(f"{name} does not load as a model: {reason}{hint}") from error


def split_revision(name: str) -> tuple[str, str | None]:
    """Return a model's folder or Hub id, and the revision that its name gives."""
    if os.path.isdir(name):
        return name, None
    repo, _, revision = name.partition("@")
    return repo, revision or None


def at_commit(name: str) -> str:
    """Return the name of a Hub model with the commit that it now stands for. A folder's name is returned as it is."""
    if os.path.isdir(name):
        return name
    repo, _ = split_revision(name)
    return f"{repo}@{_folder_of(name).name}"


def _folder_of(name: str) -> Path:
    """A whole model's folder, or its snapshot in the Hub's cache, which is named after the commit."""
    if os.path.isdir(name):
        return Path(name)
    repo, revision = split_revision(name)
    with model_errors(name):
        return Path(hf_hub_download(repo, "config.json", revision=revision)).parent


def optional_text(name: str, file: str) -> str | None:
    """Return a file of a model's folder or repository, or None if it has none. A failed fetch is an error."""
    with model_errors(name):
        path = Path(name, file) if os.path.isdir(name) else _fetch_if_present(name, file)
        return path.read_text("utf-8") if path and path.is_file() else None


def optional_json(name: str, file: str) -> dict[str, Any] | None:
    with model_errors(name):
        return json.loads(optional_text(name, file) or "null")


def _fetch_if_present(name: str, file: str) -> Path | None:
    repo, revision = split_revision(name)
    try:
        return Path(hf_hub_download(repo, file, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        # A mirror may answer with a bare 404, which the client does not tell from an outage.
        if isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404:
            return None
        known_absent = try_to_load_from_cache(repo, file, revision=revision) is not None
        if known_absent or is_offline_mode():
            return None
        raise UserError(
            f"{name}: the Hub did not say whether it has a {file}. Check the network and try again. "
            "To use only what is in the cache, set HF_HUB_OFFLINE=1."
        ) from error


def drop_idle_sampling(model: PreTrainedModel) -> None:
    """Unset the sampling settings of a model that does not sample, as Vicuna has. transformers refuses to save them."""
    settings = getattr(model, "generation_config", None)
    if settings and not settings.do_sample:
        settings.temperature = None
        settings.top_p = None
        settings.top_k = None


def read_pin(adapter: str) -> BasePin | None:
    """Return an adapter's record of its base. An adapter may have none."""
    text = optional_text(adapter, PIN_FILE)
    with model_errors(adapter):
        return BasePin.model_validate_json(text) if text else None


def base_of(name: str) -> str | None:
    """Return the name of the model that `name` is an adapter on, or None if it is a whole model."""
    adapter = optional_json(name, "adapter_config.json")
    if adapter is None:
        return None
    recorded = adapter["base_model_name_or_path"]
    if adapter.get("revision") and not os.path.isabs(recorded):
        return f"{recorded}@{adapter['revision']}"
    pin = read_pin(name)
    if pin and pin.in_run:
        return _base_in_run(name) or recorded
    if pin or Path(recorded).name != BASE:
        return recorded
    # Without a pin, a run's own base is known by its mark. A push drops the mark, and shortens the path to `base`.
    own = _base_in_run(name)
    if own and (recorded == BASE or any(BASE_MARK.fullmatch(file) for file in os.listdir(own))):
        return own
    if recorded == BASE:
        raise UserError(f"{name} lacks its folder {BASE}/, which holds the model that it is an adapter on.")
    return recorded


def _base_in_run(adapter: str) -> str | None:
    if os.path.isdir(adapter):
        folder = Path(adapter).resolve()
    else:
        with model_errors(adapter):
            folder = Path(snapshot_download(adapter, allow_patterns=f"{BASE}/*"))
    run = folder.parent if folder.name.startswith("checkpoint-") else folder
    return str(run / BASE) if (run / BASE).is_dir() else None


def require_pinned_base(adapter: str, base: str) -> None:
    """Refuse a base folder that does not hold the weights that `adapter` was trained on."""
    pin = read_pin(adapter)
    if not pin or not pin.content:
        return
    if not os.path.isdir(base) or folder_content(base, pin.in_run) != pin.content:
        raise UserError(
            f"{adapter} is an adapter on {base}, which is not there or no longer holds the model that it was "
            "trained on. Put that model back, or give its new folder as base_model_name_or_path in adapter_config.json."
        )


def model_config(name: str) -> PreTrainedConfig:
    """Return the config of a model, or of an adapter's base."""
    base = base_of(name)
    if base and not os.path.isdir(base):
        require_pinned_base(name, base)  # a folder that is gone is not to be looked for on the Hub
    source, revision = split_revision(base or name)
    if revision and os.path.isdir(source):
        raise UserError(f"The folder {source} hides the Hub's model of that name. Run this from another folder.")
    with model_errors(base or name):
        return AutoConfig.from_pretrained(source, revision=revision)


def load_weights(
    name: str, dtype: torch.dtype, device: torch.device | None = None, **options: Any
) -> PreTrainedModel | PeftModel:
    """Load a whole model, or an adapter on its base, in `dtype`. `options` are those of `from_pretrained`.

    Each weight goes from its file straight to `device`, so the host never holds a copy of the model.
    """
    base = base_of(name)
    if base:
        require_pinned_base(name, base)
    if is_deepspeed_zero3_enabled():  # which places the weights itself
        read_either_layout(model_config(name))
    elif device:
        options["device_map"] = {"": device}
    model = _from_pretrained(base or name, dtype, **options)
    updated = {key: model.get_parameter(key) for key in updated_weights(model)}
    unquantized = {key: weight for key, weight in updated.items() if weight.is_floating_point()}
    for weight, stored in stored_weights(base or name, unquantized, dtype):
        weight.data.copy_(round_stochastically(stored, dtype))
    return _with_adapter(model, name, dtype) if base else model


def _from_pretrained(name: str, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    config = model_config(name)
    model_class = GROUNDED[config.model_type] if is_grounded(config) else AutoModelForImageTextToText
    source, revision = split_revision(name)
    if os.path.isdir(source):
        source = os.path.abspath(source)
    options = {key: value for key, value in (options | {"revision": revision}).items() if value is not None}
    with model_errors(name):
        # With kernels, each switch between training and evaluation would ask the Hub for code to replace layers with.
        model, loaded = model_class.from_pretrained(
            source, dtype=dtype, use_kernels=False, output_loading_info=True, **options
        )
    missing = loaded["missing_keys"]
    if missing:
        raise UserError(f"{source} lacks {len(missing)} of its model's weights, such as {min(missing)}.")
    drop_idle_sampling(model)
    return model


def _with_adapter(model: PreTrainedModel, adapter: str, dtype: torch.dtype) -> PeftModel:
    pin = read_pin(adapter)
    with model_errors(adapter):
        adapted = PeftModel.from_pretrained(model, adapter)
        if not pin or not pin.fp32:
            return adapted
        saved = load_peft_weights(adapter, device="cpu")
    tuned = {key: value for key, value in saved.items() if ".lora_" not in key}
    if dtype == torch.float32:
        mark_updated(model.config, "tuned", map(plain_name, tuned))
    elif tuned:
        rounded = {key: round_stochastically(value, dtype) for key, value in tuned.items()}
        set_peft_model_state_dict(adapted, saved | rounded)
    return adapted


def stored_weights(
    name: str, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield some weights of the whole model `name`, each with its stored value in fp32, if `dtype` may round them."""
    if not weights or dtype == torch.float32 or is_stored_in(name, dtype):
        return
    if getattr(model_config(name), "quantization_config", None):
        return
    # Only transformers knows the names that the files use. It reads a group at a time, since every rank does this.
    with private.whole_models():
        outline = _from_pretrained(name, torch.float32, device_map="meta")
    unread = dict.fromkeys(outline.state_dict(), torch.device("meta"))
    for group in _in_groups(weights):
        places = unread | dict.fromkeys(group, torch.device("cpu"))  # the text "cpu" would ask for offloading
        with private.whole_models(), warnings.catch_warnings(action="ignore"):  # that it names weights, not modules
            exact = _from_pretrained(name, torch.float32, device_map=places)
        for key in group:
            yield weights[key], exact.get_parameter(key).data
        del exact
        gc.collect()  # accelerate's hooks tie the model in a cycle


def _in_groups(weights: Mapping[str, torch.Tensor]) -> Iterator[list[str]]:
    group: list[str] = []
    size = 0
    for key, weight in weights.items():
        if size >= STORED_GROUP:
            yield group
            group = []
            size = 0
        group.append(key)
        size += full_size(weight)
    yield group


def full_size(weight: torch.Tensor) -> int:
    """Return how many numbers a weight has. ZeRO-3 leaves each rank an empty tensor that knows its full size."""
    return getattr(weight, "ds_numel", weight.numel())


def is_stored_in(name: str, dtype: torch.dtype) -> bool:
    stored = set()
    for file in _folder_of(name).glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            stored |= {tensors.get_slice(key).get_dtype() for key in tensors.keys()}  # noqa: SIM118 (it is no dict)
    return stored == {SAFETENSORS_TYPES[dtype]}


def unwrapped(model: PreTrainedModel | PeftModel) -> PreTrainedModel:
    """Return the transformers model itself. Any adapters are in its layers, so they still apply."""
    return model.get_base_model() if isinstance(model, PeftModel) else model
