"""Time the commands other than training, whole and with empty caches, and training on rows of unusual size."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks.prepare import generate
from tests.hub_server import USER, HubServer
from vlm_hf.config import DEFAULT_MODEL, DEFAULT_PROMPT

PLAIN_LOOP = """
import sys
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
name, dtype, prompt, *images = sys.argv[1:]
processor = AutoProcessor.from_pretrained(name, do_image_splitting=False, do_resize=False)
model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, device_map="auto")
for image in images:
    parts = [{"type": "image", "image": Image.open(image).convert("RGB")}, {"type": "text", "text": prompt}]
    options = dict(add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt")
    inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options).to(model.device)
    print(processor.decode(model.generate(**inputs, max_new_tokens=64, do_sample=False)[0, inputs.input_ids.shape[1]:]))
"""
TRAIN = "--max_tiles 1 --val_fraction 0 --save_strategy no --overwrite --output_dir run"


def timed(title: str, *command: object, status: int = 0) -> None:
    """Run Python with these arguments, and print its time and peak memory as a table's row."""
    with tempfile.TemporaryDirectory() as cache, open("log", "w") as log:
        env = os.environ | {"VLM_HF_CACHE": cache}
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, command)], env=env, stdout=log, stderr=log)
        _, ended, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ended) != status:
        raise SystemExit(f"{title} failed:\n{Path('log').read_text()}")
    print(f"| {title} | {time.perf_counter() - started:.1f} s | {usage.ru_maxrss / 1e6:.2f} GB |", flush=True)


def ours(title: str, words: str, *more: object, status: int = 0) -> None:
    timed(title, "-m", "vlm_hf", *words.split(), *more, status=status)


def write(name: str, value: object) -> str:
    Path(name).write_text(json.dumps(value))
    return name


def answering(captions: Path, photos: list[Path]) -> None:
    ours("--help", "train caption --help")
    ours("a mistyped key", "train caption --max_tile 1", status=1)
    from benchmarks.workloads import DTYPE  # late, since a command's peak memory starts at that of this process

    decoding = f"--model {DEFAULT_MODEL} --max_tiles 1 --max_new_tokens 64"
    for some in (photos[:1], photos):
        timed(f"plain generate loop, {len(some)} images", "-c", PLAIN_LOOP, DEFAULT_MODEL, DTYPE, DEFAULT_PROMPT, *some)
        ours(f"predict, {len(some)} images", f"predict {decoding}", *some)
    ours(f"eval, {len(photos)} images, with the loss", f"eval {decoding} --data", captions)


def scoring(captions: Path, photos: list[Path]) -> None:
    """Time the scoring of a file. Each caption is the first half of one real caption and the second half of another."""
    annotations = json.loads(captions.read_text())["annotations"]
    real = [row["caption"].split() for row in annotations]
    chance = random.Random(0)
    texts = [" ".join(chance.choice(real)[:5] + chance.choice(real)[5:]) for _ in range(30_000)]
    rows = [{"id": number, "image_id": number % 5000, "caption": text} for number, text in enumerate(texts)]
    images = [{"id": number, "file_name": f"{number}.jpg"} for number in range(5000)]
    references = write("references.json", {"images": images, "annotations": rows[5000:]})
    answers = write("answers.json", rows[:5000])
    ours("score 5,000 captions", f"eval --predictions {answers} --data {references}")


def large_rows(captions: Path, photos: list[Path]) -> None:
    for tokens in (1000, 4000):
        messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "so " * (tokens - 80)}]
        data = write("long.json", [{"messages": messages, "images": [str(photos[0])]}])
        ours(f"train on a row of {tokens:,} tokens", f"train instruct {TRAIN} --max_length 4096 --data {data}")
    for count in (5, 50):
        image = {"id": 1, "file_name": str(photos[0]), "caption": "cat " * count, "dataset_name": "flickr"}
        boxes = [{"bbox": [n, n, 99, 99], "tokens_positive": [[4 * n, 4 * n + 3]]} for n in range(count)]
        rows = [box | {"id": number, "image_id": 1} for number, box in enumerate(boxes)]
        data = write("regions.json", {"images": [image], "annotations": rows})
        ours(f"train on {count} regions, alone and in one row", f"train ground {TRAIN} --data {data}")


def data_commands(captions: Path, photos: list[Path]) -> None:
    """Time what is done with data before a run, on generated dialogues. The Hub is a server in this process."""
    for count in (100, 40_000):
        folder = Path(f"dialogues_{count}")
        shutil.rmtree(folder, ignore_errors=True)
        generate(folder, count, images=count // 2)
        prepared = folder / "prepared"
        size = f"{count:,} dialogues"
        ours(f"prepare, {size}", f"prepare --data {folder}/data.json --max_tiles 1 --output_dir {prepared}")
        ours(f"show --html, {size}", f"show {prepared} --html {folder}/page.html")
        ours(f"plan, {size}", f"plan instruct --data {prepared}")
        with HubServer() as hub, mock.patch.dict(os.environ, hub.env(folder.resolve() / "home")):
            ours(f"push, {size}", f"push {prepared} {USER}/dialogues")


def write_adapter(folder: Path, is_large: bool) -> None:
    """Write a LoRA adapter for the default model, or for LLaVA-1.5-7B's shape with a quarter of its layers."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from benchmarks.shapes import llava
    from benchmarks.tools.job import LORA_RANK, LORA_TARGETS

    base = DEFAULT_MODEL
    if is_large:
        base = str(folder.resolve() / "base")
        shape = llava()
        shape.config.text_config.num_hidden_layers //= 4
        shape.model("cpu").save_pretrained(base)
        shape.processor.save_pretrained(base)
    lora = LoraConfig(r=LORA_RANK, target_modules=LORA_TARGETS, init_lora_weights=False)
    get_peft_model(AutoModelForImageTextToText.from_pretrained(base), lora).save_pretrained(folder / "run")
    AutoProcessor.from_pretrained(base).save_pretrained(folder / "run")


def exporting(captions: Path, photos: list[Path]) -> None:
    for size, is_large in (("256M", False), ("2.2B", True)):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            # In a process of its own, since a command's peak memory starts at that of this one.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_adapter, Path(folder), is_large).result()
            for dtype in ("float32", "bfloat16"):
                ours(f"export to {dtype}, {size} weights", f"export {folder}/run {folder}/{dtype} --dtype {dtype}")


def main() -> None:
    parts = {part.__name__: part for part in (scoring, data_commands, exporting, answering, large_rows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captions", type=Path, help="a small captions_NAME.json in COCO's layout")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--output_dir", type=Path, default="outputs/bench/commands")
    args = parser.parse_args()
    captions = args.captions.resolve()
    image_folder = captions.parents[1] / captions.stem.removeprefix("captions_")
    photos = sorted(image_folder.glob("*.jpg"))
    args.output_dir.mkdir(parents=True, exist_ok=True)
    os.chdir(args.output_dir)
    for name in args.parts:
        parts[name](captions, photos)


if __name__ == "__main__":
    main()
