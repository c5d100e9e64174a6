"""`vlm-hf predict --data`, against the stock model asked one row at a time."""

import json
import shutil
import socket
import sys
from pathlib import Path

import pytest
import reference
import torch
from clips import movie
from datasets import Dataset
from runs import dialogue, flags, photo, prepare, read, shell, write
from transformers import AutoModelForImageTextToText, AutoProcessor

from vlm_hf.cli import main
from vlm_hf.inference.runner import Runner

TOKENS = 6
QUESTIONS = ["What colour is it?", "How many circles?", "Is the red square left of the blue one?"]
SYSTEMS = ["Be brief.", None, None, "Answer with a number.", None]
BAD = {4: "there is no such file", 9: "line 10", 13: "damaged", 16: "empty"}


def lines_of(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def words(model, data, folder, **keys):
    usual = {"max_new_tokens": TOKENS, "bf16": False, "per_device_eval_batch_size": 3}
    return flags(model=model, data=data, output_dir=folder, **usual | keys)


def predict(model, data, folder, **keys):
    main(["predict", *words(model, data, folder, **keys)])
    return lines_of(folder)


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("smolvlm")


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Three questions about each of five images, as far apart as they can be, with no answers."""
    folder = tmp_path_factory.mktemp("rows")
    images = [str(photo(folder / f"{seed}.png", seed=seed)) for seed in range(5)]
    pairs = [(image, question) for question in QUESTIONS for image in images]
    return [
        {"id": f"q{number}", "image": image, "question": question, "system": SYSTEMS[number % 4]}
        for number, (image, question) in enumerate(pairs)
    ]


@pytest.fixture(scope="module")
def data(rows, tmp_path_factory):
    """The rows with the bad ones of BAD among them."""
    folder = tmp_path_factory.mktemp("data")
    (folder / "damaged.png").write_text("no image")
    lines = [json.dumps(row) for row in rows]
    lines.insert(4, json.dumps({"id": "lost", "image": "lost.png", "question": "Well?"}))
    lines.insert(9, '{"id": "half')
    lines.insert(13, json.dumps({"id": 13, "image": "damaged.png", "question": "Well?"}))
    lines.insert(16, json.dumps({"id": "mute", "image": rows[0]["image"], "question": " ", "choices": ["a", "b"]}))
    (folder / "rows.jsonl").write_text("\n".join(lines))
    return folder / "rows.jsonl"


@pytest.fixture(scope="module")
def stock_answers(model, rows):
    processor = AutoProcessor.from_pretrained(model)
    stock = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    answers = []
    for row in rows:
        record = dialogue(f"<image>{row['question']}", images=[row["image"]])
        if row["system"]:
            record["messages"].insert(0, {"role": "system", "content": row["system"]})
        prompt = processor.apply_chat_template(reference._messages(record), add_generation_prompt=True)
        inputs = reference._encode(processor, prompt, record)
        ids = stock.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.decode(ids, skip_special_tokens=True).strip())
    assert len(set(answers)) > 3
    return answers


def assert_as_stock(lines, rows, stock_answers):
    assert {number for number, line in enumerate(lines) if "error" in line} == BAD.keys()
    assert all(BAD[number] in lines[number]["error"] and "prediction" not in lines[number] for number in BAD)
    found = [
        (line["id"], line["images"], line["question"], line["prediction"]) for line in lines if "error" not in line
    ]
    pairs = zip(rows, stock_answers, strict=True)
    assert found == [(row["id"], [row["image"]], row["question"], answer) for row, answer in pairs]


@pytest.fixture
def batches(monkeypatch):
    """The number of answers of each batch. With `stop_at` set, the job is interrupted at that batch."""

    class Batches(list):
        stop_at = None

    seen = Batches()
    generate = Runner.generate

    def counting(self, *arguments):
        if len(seen) == seen.stop_at:
            raise KeyboardInterrupt
        answers = generate(self, *arguments)
        seen.append(len(answers))
        return answers

    monkeypatch.setattr(Runner, "generate", counting)
    return seen


def test_each_row_gets_its_answer_or_its_error_in_order(model, data, rows, stock_answers, tmp_path, capsys):
    assert_as_stock(predict(model, data, tmp_path), rows, stock_answers)
    assert "Answered 15 of 19 rows" in (out := capsys.readouterr().out) and "with an error: 4." in out


def test_an_images_questions_share_its_tower_pass(model, rows, tmp_path, monkeypatch):
    seen = []
    tower = type(AutoModelForImageTextToText.from_pretrained(model).model.vision_model)
    forward = tower.forward
    monkeypatch.setattr(tower, "forward", lambda *args, **keys: seen.append(1) or forward(*args, **keys))
    predict(model, write(tmp_path / "once.json", rows[:5]), tmp_path / "once", per_device_eval_batch_size=1)
    once = len(seen)
    predict(model, write(tmp_path / "all.json", rows), tmp_path / "all")
    assert len(seen) - once == once > 0


def test_an_interrupted_job_does_only_the_rest_and_draws_the_same_samples(model, data, batches, tmp_path, monkeypatch):
    for module in ("answering", "job"):
        monkeypatch.setattr(f"vlm_hf.prediction.{module}.WINDOW", 12)
    keys = {"temperature": 1.5, "top_p": 0.9, "seed": 1}
    whole = predict(model, data, tmp_path / "whole", **keys)
    expected = batches.copy()
    batches.clear()
    for batches.stop_at, written in ((1, range(1, 12)), (len(expected) - 1, range(12, len(whole)))):
        with pytest.raises(SystemExit, match="130"):
            predict(model, data, tmp_path / "out", **keys)
        assert len(lines_of(tmp_path / "out")) in written  # in the first window, and in the second
    for name in ("predictions.jsonl", ".predict_journal.jsonl"):
        with (tmp_path / "out" / name).open("a") as file:
            file.write('{"id": "cut sh')
    batches.stop_at = None
    assert predict(model, data, tmp_path / "out", **keys) == whole
    assert predict(model, data, tmp_path / "out", **keys) == whole
    assert batches == expected
    assert predict(model, data, tmp_path / "other", **keys | {"seed": 2}) != whole


def test_another_job_is_refused_and_no_file_of_the_users_is_replaced(model, rows, batches, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    data = write(tmp_path / "rows.json", rows)
    out = tmp_path / "out"
    batches.stop_at = 1
    with pytest.raises(SystemExit, match="130"):
        predict(model, data, out)
    batches.stop_at = None
    before = lines_of(out)
    other_data = write(tmp_path / "other.json", [*rows[:-1], rows[-1] | {"question": "Why?"}])
    other_model = shutil.copytree(model, tmp_path / "other")
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (other_model / "model.safetensors").write_bytes(weights)
    for name, arguments, keys in [
        ("data", (model, other_data), {}),
        ("model", (other_model, data), {}),
        ("max_new_tokens", (model, data), {"max_new_tokens": 2}),
        ("dtype", (model, data), {"bf16": True}),
    ]:
        with pytest.raises(SystemExit, match=f"changed: {name}"):
            predict(*arguments, out, **keys)
    assert lines_of(out) == before
    moved = model.rename(tmp_path / "moved")
    assert len(predict(moved, data, out, per_device_eval_batch_size=2)) == len(rows)
    assert predict(moved, other_data, out, overwrite=True)[-1]["question"] == "Why?"

    (out / "predictions.jsonl").write_text("mine, with no end of line")
    for keys in ({}, {"overwrite": True}):
        with pytest.raises(SystemExit, match="changed since"):
            predict(moved, other_data, out, **keys)
    assert (out / "predictions.jsonl").read_text() == "mine, with no end of line"


def test_a_folder_of_bare_images_is_asked_the_prompt(model, rows, stock_answers, tmp_path):
    (tmp_path / "photos").mkdir()
    for row in rows[1:3]:
        shutil.copy(row["image"], tmp_path / "photos")
    lines = predict(model, tmp_path / "photos", tmp_path / "out", prompt=QUESTIONS[0])
    assert [(line["id"], line["prediction"]) for line in lines] == [
        ("1.png", stock_answers[1]),
        ("2.png", stock_answers[2]),
    ]
    with pytest.raises(SystemExit, match="would be read as data"):
        predict(model, tmp_path / "photos", tmp_path / "photos/out")


def test_system_is_for_the_rows_that_have_none(model, rows, stock_answers, tmp_path):
    data = write(tmp_path / "rows.json", [rows[0], rows[3] | {"system": None}])
    lines = predict(model, data, tmp_path / "out", system=SYSTEMS[3])
    assert [line["prediction"] for line in lines] == [stock_answers[0], stock_answers[3]]


def test_a_dialogue_that_does_not_fit_is_never_cut_to_an_earlier_question(model, tmp_path):
    long = "red " * 200
    rows = [
        dialogue("Well?", "yes", long, "no"),
        dialogue("Well?", "yes", "And?", long),
        dialogue("Well?", "yes", "And?"),
    ]
    lines = predict(model, write(tmp_path / "rows.json", rows), tmp_path / "out", max_length=100)
    assert "do not fit" in lines[0]["error"]
    assert lines[1]["prediction"] == lines[2]["prediction"]


def test_a_file_with_no_usable_row_and_a_key_of_training_are_refused(model, tmp_path):
    data = write(tmp_path / "rows.json", [{"image": "lost.png", "question": "Well?"}])
    with pytest.raises(SystemExit, match="No row could be used.*lost.png"):
        predict(model, data, tmp_path / "out")
    with pytest.raises(SystemExit, match="learning_rate does not apply to predict"):
        predict(model, data, tmp_path / "out", learning_rate=1)


@pytest.mark.parametrize("kind", ["questions", "captions", "prepared"])
def test_eval_is_prediction_and_then_scoring(model, rows, kind, tmp_path):
    """In the machine's own precision, and with the limit that follows the references."""
    answers = ["red", "a blue circle and " * 12 + "no more", "yes"]
    if kind == "questions":
        table = [row | {"answer": answers[number % 3]} for number, row in enumerate(rows[:7])]
    else:  # the captions of an image lie apart
        table = [{"image": row["image"], "caption": answers[number % 3]} for number, row in enumerate(rows[:7])]
    data = write(tmp_path / "table.json", table)
    if kind == "prepared":
        prepare(tmp_path / "prepared", model=model, data=data)
        data = tmp_path / "prepared"
    main(["predict", *flags(model=model, data=data, output_dir=tmp_path / "predict")])
    main(["eval", *flags(predictions=tmp_path / "predict/predictions.jsonl", data=data, output_dir=tmp_path / "file")])
    main(["eval", *flags(model=model, data=data, output_dir=tmp_path / "model")])

    expected = lines_of(tmp_path / "model")
    assert len(expected) == (7 if kind == "questions" else 5) and any(line.get("truncated") for line in expected)
    assert lines_of(tmp_path / "file") == expected
    for line in expected:
        line["scores"].pop("cider", None)  # which depends on the whole set
    assert lines_of(tmp_path / "predict") == expected
    scores = read(tmp_path / "file/all_results.json")
    assert scores.items() < read(tmp_path / "model/all_results.json").items() and "eval_rouge_l" in scores


def test_a_users_function_gets_the_media_that_the_model_saw(tiny, rows, tmp_path, monkeypatch):
    (tmp_path / "seen_media.py").write_text(
        "def width(image):\n    return [each and each.width for each in image]\n"
        "def frames(video):\n    return [each and len(each) for each in video]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    keys = {"metrics": "seen_media:width,seen_media:frames", "max_frames": 3}
    embedded = {"image": {"bytes": Path(rows[0]["image"]).read_bytes()}, "question": "Well?"}
    Dataset.from_list([embedded]).to_parquet(tmp_path / "table.parquet")
    videos = [movie(tmp_path / "clip.mp4", 40), [row["image"] for row in rows[:2]]]
    clips = write(tmp_path / "clips.json", [{"video": video, "question": "Well?"} for video in videos])
    lines = predict(tiny("internvl"), [clips, tmp_path / "table.parquet"], tmp_path / "out", **keys)
    assert [line["scores"] for line in lines] == [{"frames": 3}, {"frames": 2}, {"width": 48}]


def test_metrics_are_checked_against_rows_after_the_first_window(model, rows, tmp_path, monkeypatch):
    for module in ("job", "answering"):
        monkeypatch.setattr(f"vlm_hf.prediction.{module}.WINDOW", 2)
    (tmp_path / "late_column.py").write_text("def grade(level):\n    return level\n")
    monkeypatch.syspath_prepend(tmp_path)
    data = write(tmp_path / "rows.json", [*rows[:2], rows[2] | {"answer": "red", "level": 3}])
    lines = predict(model, data, tmp_path / "out", metrics="exact_match,late_column:grade")
    assert lines[-1]["scores"] == {"exact_match": 0, "grade": 3}


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks meet on the interface lo")
def test_two_ranks_write_what_one_does(model, data, rows, stock_answers, batches, tmp_path):
    sampled = {"temperature": 1.5}
    expected = predict(model, data, tmp_path / "alone", **sampled)
    batches.stop_at = len(batches) + 2
    with pytest.raises(SystemExit, match="130"):
        predict(model, data, tmp_path / "resumed", **sampled)
    commands = [
        words(model, data, tmp_path / "greedy"),
        words(model, data, tmp_path / "resumed", **sampled),
        words(model, data, tmp_path / "greedy", **sampled),  # which both ranks must refuse
    ]
    script = tmp_path / "script.py"
    script.write_text(
        "from vlm_hf.cli import main\n"
        f"for words in {commands!r}:\n"
        "    try:\n"
        "        main(['predict', '--use_cpu', *words])\n"
        "    except SystemExit as error:\n"
        "        print(error)\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = f"torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}"
    out = shell(*launcher.split(), script, env={"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}).stdout
    assert (out.count("Answered 15 of 19"), out.count("changed: temperature")) == (2, 2)
    assert_as_stock(lines_of(tmp_path / "greedy"), rows, stock_answers)
    assert lines_of(tmp_path / "resumed") == expected
