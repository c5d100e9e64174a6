"""Flags and a YAML file to a `Config`."""

import ast
import importlib.util
import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from vlm_hf.config import Config
from vlm_hf.errors import UserError, suggestion
from vlm_hf.files import shipped
from vlm_hf.sources import FORMATS

OWN_KEYS = [key for key, field in Config.model_fields.items() if field.description]
SOURCE_KEYS = ["split", "subset", "revision", "caption_template", "names"]
SOURCE_KEYS += sorted({key for each in FORMATS.values() for key in each.options.model_fields})
MAX_YAML_BYTES, MAX_YAML_VALUES = 2**20, 100_000


class _Loader(yaml.SafeLoader):
    """Reads scalars as flags are read, by the type of their key, where YAML 1.1 makes `no` false and `1e-4` text."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(name: str | Path) -> dict[str, Any]:
    """A YAML file, or one of recipes/configs by its bare name."""
    configs = shipped("recipes") / "configs"
    path = Path(name) if Path(name).is_file() else configs / f"{str(name).removesuffix('.yaml')}.yaml"
    if not path.is_file():
        raise UserError(f"{name}: no such YAML file.{suggestion(Path(name).stem, (p.stem for p in configs.iterdir()))}")
    if path.stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{name} is too large for a YAML file of settings. Data goes after --data.")
    try:
        values = yaml.load(path.read_bytes(), _Loader)
        pending, count = [values], 0
        while pending and (count := count + 1) < MAX_YAML_VALUES:  # aliases can repeat a list without end
            value = pending.pop()
            pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    except (yaml.YAMLError, RecursionError) as error:
        hint = "Save it as UTF-8, indent with spaces, and put Windows paths in single quotes."
        raise UserError(f"{name} is not valid YAML: {error}\n{hint}") from None
    if pending:
        raise UserError(f"{name} holds over {MAX_YAML_VALUES:,} values. Check its aliases.")
    if not isinstance(values, dict):
        raise UserError(f"{name} must hold lines of `key: value`. Data goes after --data.")
    return {_key(key): value for key, value in values.items()}


def _key(text: object) -> str:
    return str(text).strip().lower().replace("-", "_")


def read_arguments(argv: Sequence[str]) -> dict[str, Any]:
    """`[RUN.yaml] [--key value ...]` as one mapping in which flags win."""
    files: list[str] = []
    flags: dict[str, list[str]] = {}
    words = files
    for word in argv:
        if match := re.fullmatch(r"--([\w-]+)(?:=(.*))?", word, re.DOTALL):
            flags[_key(match[1])] = [] if match[2] is None else [match[2]]
            # `deepspeed` puts --local_rank=N before the YAML file.
            words = flags[_key(match[1])] if match[2] is None else files
        else:
            words.append(word)
    if len(files) > 1:
        raise UserError(f"Expected one YAML file before the flags, but got {' '.join(files)}. Write --key value.")
    values = read_yaml(files[0]) if files else {}
    for key, words in flags.items():
        value = words if len(words) > 1 else words[0] if words else "true"
        values[key] = None if value == "null" else value
    return values


def training_keys() -> list[str]:
    """The fields of `TrainingArguments`, read from its source, since importing it would keep a typo waiting."""
    spec = importlib.util.find_spec("transformers")
    assert spec and spec.origin
    module = ast.parse(Path(spec.origin).with_name("training_args.py").read_bytes())
    [body] = [node.body for node in module.body if isinstance(node, ast.ClassDef) and node.name == "TrainingArguments"]
    return [node.target.id for node in body if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)]


def _require_known(keys: Iterable[str]) -> None:
    known = [*OWN_KEYS, *SOURCE_KEYS, *training_keys()]
    for key in keys:
        if key not in known:
            raise UserError(f"Unknown key '{key}'.{suggestion(key, known)} --help lists the keys.")


def make_config(values: dict[str, Any]) -> Config:
    _require_known(values)
    values = {key: value for key, value in values.items() if value is not None}
    own = {key: values.pop(key) for key in OWN_KEYS if key in values}
    if isinstance(own.get("tune"), str):
        own["tune"] = own["tune"].replace(",", " ").split()
    options = {key: values.pop(key) for key in SOURCE_KEYS if key in values}
    try:
        return Config(**own, source_options=options, training=values)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def explain(error: ValidationError, key: str = "") -> str:
    first = error.errors()[0]
    if first["type"] == "value_error":
        return first["msg"].removeprefix("Value error, ")
    return f"{key or first['loc'][0]}: {first['msg']}, but got {json.dumps(first['input'], default=str)}."


def parse_config(recipe: str, argv: Sequence[str] | None = None) -> Config:
    """A recipe's defaults, then the sample's settings if no data is given, then the YAML file, then the flags."""
    argv = sys.argv[1:] if argv is None else argv
    if {"-h", "--help"} & set(argv):
        print(usage(f"recipes/{recipe}.py"))
        raise SystemExit(0)
    given = read_arguments(argv)
    values = read_yaml("defaults") | read_yaml(f"defaults_{recipe}")
    if "local_rank" in given:  # passed by the `deepspeed` launcher alone
        values["deepspeed"] = "zero2"
        del given["local_rank"]
    if given.get("data") is None:
        name = given.pop("sample", recipe)
        _require_known(given)  # before the sample is drawn
        from vlm_hf.sample import sample_folder

        sample, folder = read_yaml(f"sample_{name}"), sample_folder()
        for key in sample.keys() & {"data", "eval_data"}:
            sample[key] = [entry | {"path": str(folder / entry["path"])} for entry in sample[key]]
        values |= sample
        given.pop("data", None)
    return make_config(values | given)


def usage(command: str) -> str:
    lines = [f"  --{key:<25}{Config.model_fields[key].description}" for key in OWN_KEYS]
    return "\n".join(
        [
            f"usage: {command} [RUN.yaml] [--key value ...]\n",
            *lines,
            f"  --{'sample':<25}without data: caption, instruct, region, segment or ground (default: the recipe's)",
            f"\nOptions of sources: {', '.join(SOURCE_KEYS)}.",
            "Every key of transformers' TrainingArguments works too. A YAML file holds the same keys; flags win.",
        ]
    )
