"""The `vlm-hf` command: its arguments, and what it prints.

Each subcommand imports what it needs when it runs, so that help and typos answer at once.
"""

import argparse
import logging
import os
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from vlm_hf.config import Augmentation
from vlm_hf.console import command, escape_controls, is_first_rank
from vlm_hf.errors import UserError
from vlm_hf.files import require_empty
from vlm_hf.media.near_match import near_match
from vlm_hf.own_files import OwnFiles
from vlm_hf.prediction.keys import FILE_KEYS, KEYS, images_and_settings, prediction_config
from vlm_hf.settings import make_config, parse_config, read_arguments, recipe_names, split_arguments, usage
from vlm_hf.urls import is_url

log = logging.getLogger(__name__)

RECIPES = recipe_names()


class _Once(argparse.Action):
    """Refuses a second value, where argparse would drop the first."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: object = None,
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"--{self.dest} takes one value. Run the command once for each.")
        setattr(namespace, self.dest, values)


def main(argv: Sequence[str] | None = None) -> None:
    root = parser()
    args, rest = root.parse_known_args(argv)
    if rest and not args.takes_settings:
        root.error(f"unknown arguments: {' '.join(rest)}")
    args.settings = rest  # `[RUN.yaml] [--key value ...]`
    with command():
        args.command(args)


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser("vlm-hf", description="Train vision-language models on the Hugging Face stack.")
    subparsers = root.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, run: Callable[[argparse.Namespace], None], summary: str, takes_settings: bool = False
    ) -> argparse.ArgumentParser:
        _, _, list_of_keys = usage(f"vlm-hf {name}").partition("\n")
        sub = subparsers.add_parser(
            name,
            help=summary,
            epilog=list_of_keys if takes_settings else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        sub.set_defaults(command=run, takes_settings=takes_settings)
        return sub

    train_arguments(add("train", train, "run a recipe: train RECIPE [RUN.yaml] [--key value ...]", takes_settings=True))
    plan_arguments(add("plan", plan, "estimate a run's work and memory: plan RECIPE [RUN.yaml]", takes_settings=True))
    add("prepare", prepare, "tokenize raw files: prepare --data FILE --output_dir OUT", takes_settings=True)
    show_arguments(add("show", show, "show what a prepared folder will teach"))
    push_arguments(add("push", push, "push a prepared folder to the Hub, privately"))
    evaluate_arguments(add("eval", evaluate, "score a model: eval --model RUN --data FILE", takes_settings=True))
    predict_arguments(add("predict", predict, "answer about images, or about each row of a file", takes_settings=True))
    export_arguments(add("export", export, "write one folder that plain transformers loads, with adapters merged"))
    embed_arguments(add("embed", embed, "write a tower's features for a folder of images, for --image_embeddings"))
    sample_data_arguments(add("sample-data", sample_data, "write the built-in sample in every raw format"))
    return root


def train_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("recipe", choices=RECIPES)


def train(args: argparse.Namespace) -> None:
    file, flags = split_arguments(args.settings)

    from vlm_hf.api import train

    train(args.recipe, file, **flags)


def plan_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("recipe", choices=RECIPES)
    sub.add_argument("--gpus", type=_count, default=1, metavar="N", help="how many GPUs the run will have")


def plan(args: argparse.Namespace) -> None:
    config = parse_config(args.recipe, args.settings)
    from vlm_hf.planning.plan import make_plan
    from vlm_hf.planning.summary import summary

    _say(summary(make_plan(config, args.gpus, args.recipe)))


def prepare(args: argparse.Namespace) -> None:
    values = read_arguments(args.settings)
    _require_keys(values, "data", "output_dir")
    config = make_config(values)
    from vlm_hf.data.loading import load_data

    load_data(config, Path(str(config.output_dir)).expanduser())
    _say(f"Prepared in {config.output_dir}. Look at it with: vlm-hf show {config.output_dir}")


def show_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("folder")
    sub.add_argument("--html", type=Path, metavar="FILE", help="also write a page with the images")
    sub.add_argument("--augment", nargs="+", default=[], choices=get_args(Augmentation), help="on the page's images")
    sub.add_argument("--examples", type=_count, default=3, help="how many examples to print")
    sub.add_argument("--batch_size", type=_count, default=20, help="for the figures on padding and sharing")
    sub.add_argument("--image_root", help="where the images are now, if they have moved")


def show(args: argparse.Namespace) -> None:
    if args.html:
        _require_replaceable(args.html, "show")
    elif args.augment:
        raise UserError("--augment shows its changes on a page. Give --html FILE too.")
    from vlm_hf.data.prepared import open_prepared
    from vlm_hf.reports.show import DataSummary

    summary = DataSummary(open_prepared(args.folder, args.image_root), args.batch_size)
    print(summary.text(args.examples, colour=sys.stdout.isatty()))
    if args.html:
        with _own_files(args.html.parent, "show").adding() as draft:
            (draft / args.html.name).write_text(summary.html(args.examples, args.augment), encoding="utf-8")
        _say(f"\nWrote {args.html}")


def push_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("folder")
    sub.add_argument("repo", metavar="USER/NAME")
    sub.add_argument("--public", action="store_true", help="let anyone read it")
    sub.add_argument("--no_images", action="store_true", help="leave the images out")
    sub.add_argument("--image_root", help="where the images are now, if they have moved")


def push(args: argparse.Namespace) -> None:
    from vlm_hf.data.prepared import open_prepared
    from vlm_hf.export.push_dataset import push

    prepared = open_prepared(args.folder, args.image_root)
    url = push(prepared, args.repo, args.public, not args.no_images)
    _say(f"Pushed to {url}")


def evaluate_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--predictions", type=Path, metavar="FILE", help="score a predictions.jsonl, or COCO's results")


def evaluate(args: argparse.Namespace) -> None:
    file, flags = split_arguments(args.settings)
    from vlm_hf.api import evaluate
    from vlm_hf.reports.summary import summary

    results = evaluate(file, predictions=args.predictions, **flags)
    if is_first_rank():
        _say(summary(results))


def predict_arguments(sub: argparse.ArgumentParser) -> None:
    sub.usage = "vlm-hf predict --model MODEL (IMAGE ... | --data FILE) [--output_dir DIR] [--key value ...]"
    keys = ", ".join(key for key in (*FILE_KEYS, *KEYS) if key != "local_rank")
    sub.epilog = textwrap.fill(f"Keys, which `vlm-hf eval --help` describes: {keys}, and the options of sources.", 100)
    sub.add_argument("--together", action="store_true", help="ask once about all the images")
    task = sub.add_mutually_exclusive_group()
    corners = ("X1", "Y1", "X2", "Y2")
    task.add_argument("--box", nargs=4, type=float, action="append", default=[], metavar=corners, help="describe this")
    task.add_argument("--segment", metavar="PHRASE", action=_Once, help="draw a mask for this")
    task.add_argument("--grounded_caption", action="store_true", help="caption, with a mask for each thing named")
    task.add_argument("--detect", metavar="NAME", action="append", default=[], help="find the boxes of this")


def predict(args: argparse.Namespace) -> None:
    images, words = images_and_settings(args.settings)
    values = read_arguments(words)
    folder = Path(str(values.pop("output_dir", None) or "outputs/predict")).expanduser()
    if not values.get("data"):
        _predict_images(args, images, values, folder)
        return
    if images or args.together:
        raise UserError("Give either images or --data. In a file, a row can list several images under `images`.")
    config = prediction_config(values | {"output_dir": folder})
    from vlm_hf.prediction.job import predict_file
    from vlm_hf.prediction.wording import Grounding
    from vlm_hf.reports.answer_images import draw_predictions

    grounding = Grounding(tuple(map(tuple, args.box)), args.segment, args.grounded_caption, tuple(args.detect))
    summary = predict_file(config, grounding)
    if is_first_rank():
        _say(summary)
        drawn = draw_predictions(folder.absolute())
        if drawn:
            _say(f"The boxes of {len(drawn):,} answers are drawn in {drawn[0].parent}")


def _predict_images(args: argparse.Namespace, images: list[str], values: dict[str, Any], folder: Path) -> None:
    config = prediction_config(values)
    if not images and not config.prompt:
        raise UserError("Give at least one image, a --prompt, or --data with a file or a folder.")
    for image in images:  # a mistyped name should not wait for the model
        if not (os.path.isfile(image) or is_url(image) or config.image_embeddings):
            hint = ". For a folder, give --data" if os.path.isdir(image) else near_match(image)
            raise UserError(f"Cannot use the image {image}: there is no such file{hint}")
    from vlm_hf.prediction.predictor import Predictor
    from vlm_hf.reports.answer_images import write_answer_images

    is_one_question = args.together or len(images) <= 1
    groups = [images] if is_one_question else [[image] for image in images]
    rows = [{"images": group} for group in groups]
    request = {"boxes": args.box, "segment": args.segment, "grounded_caption": args.grounded_caption}
    for group, answer in zip(groups, Predictor(**values).predict(rows, detect=args.detect, **request), strict=True):
        prefix = "" if is_one_question else f"{group[0]}: "
        _say(f"{prefix}{answer.prediction}")
        for name, box in zip(answer.labels, answer.boxes, strict=False):
            _say(f"  {name or 'box'}, in pixels: {' '.join(f'{value:.0f}' for value in box)}")
        if answer.masks or answer.boxes:
            for label, path in write_answer_images(answer, group[0], folder):
                _say(f"  {label}: {path}")
        if answer.truncated:
            log.warning(f"{prefix}The answer was cut off. Raise --max_new_tokens, if the model's context has room.")


def export_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("run")
    sub.add_argument("folder", type=Path)
    sub.add_argument("--image_embeddings", metavar="FILE", help="for a run whose embeddings name no tower")
    sub.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="16 bits round")


def export(args: argparse.Namespace) -> None:
    config = make_config({"model": args.run, "image_embeddings": args.image_embeddings})
    require_empty(args.folder)
    from vlm_hf.export.model import export

    export(config, args.folder, args.dtype)
    _say(f"Exported to {args.folder}")


def embed_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("folder", type=Path)
    sub.add_argument("output", type=_safetensors_file, metavar="FILE.safetensors")
    sub.add_argument("--vision_model", required=True, help="a CLIP or SigLIP model")
    sub.add_argument("--bf16", nargs="?", const="true", metavar="VALUE", help="as in training")


def embed(args: argparse.Namespace) -> None:
    config = make_config({"bf16": args.bf16})
    _require_replaceable(args.output, "embed")
    from vlm_hf.export.embeddings import embed

    with _own_files(args.output.parent, "embed").adding() as draft:
        count = embed(config, args.vision_model, args.folder, draft / args.output.name)
    _say(f"Wrote {count:,} embeddings to {args.output}")


def sample_data_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("folder", type=Path)
    samples = ["detect", "dpo", "grpo", "ground", "video"]
    sub.add_argument("--sample", default="", choices=samples, help="default: the scenes")


def sample_data(args: argparse.Namespace) -> None:
    from vlm_hf.sample import write_sample

    own = _own_files(args.folder, "sample")
    if not own.exists():
        require_empty(args.folder)
    with own.adding() as draft:
        write_sample(draft, args.sample)
        names = sorted(path.name for path in draft.iterdir())
    _say(f"Wrote to {args.folder}: {', '.join(names)}")


def _say(text: str) -> None:
    print(escape_controls(text))


def _require_keys(values: Mapping[str, object], *keys: str) -> None:
    for key in keys:
        if not values.get(key):
            raise UserError(f"--{key} is needed.")


def _own_files(folder: Path, writer: str) -> OwnFiles:
    """Give the files that one command has written in a folder. Those of any other command count as the user's."""
    return OwnFiles(folder.absolute(), f".vlm_hf_{writer}.json")


def _require_replaceable(file: Path, writer: str) -> None:
    if file.is_dir():
        raise UserError(f"{file} is a folder. Give the name of a file.")
    if _own_files(file.parent, writer).foreign(file.name):
        raise UserError(f"{file} holds something that this command did not write. Move it away, or choose a new name.")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, but got {text}")
    return int(text)


def _safetensors_file(text: str) -> Path:
    if Path(text).suffix != ".safetensors":
        raise argparse.ArgumentTypeError(f"expected a name that ends in .safetensors, but got {text}")
    return Path(text)
