import shutil
import signal
import sys

import fast
import pytest
import reference
import torch
from peft import PeftModel
from ruamel.yaml import YAML
from runs import (
    QUICK,
    SMOOTH,
    assert_same_training,
    dialogue,
    distance,
    flags,
    losses,
    photo,
    prepare,
    read,
    saved_weights,
    shell,
    train,
    weights,
    write,
)
from transformers import AutoModelForImageTextToText, AutoProcessor

from vlm_hf.batching import sequences
from vlm_hf.cli import main
from vlm_hf.errors import UserError
from vlm_hf.families.llava import Llava
from vlm_hf.modeling.loading import load_weights
from vlm_hf.training.callbacks import Progress


def assembled(tiny, text="chat"):
    return {"model": None, "vision_model": tiny("siglip"), "text_model": tiny(text)}


@pytest.mark.parametrize("kind", ["pretrained", "assembled"])
def test_fast_paths_and_attention_backends_end_in_the_same_weights(tiny, small, kind, tmp_path):
    keys = (
        small | SMOOTH | ({"model": tiny("smolvlm"), "max_examples": 15} if kind == "pretrained" else assembled(tiny))
    )
    train(tmp_path / "slow", share_images=False, cache_features=False, **keys)
    for attention in ("sdpa", "eager"):
        train(tmp_path / attention, attn_implementation=attention, **keys)
        assert_same_training(tmp_path / attention, tmp_path / "slow")


@pytest.mark.parametrize(
    ("keys", "passes"),
    [
        ({}, 6),
        ({"tune": "projector"}, 6),
        ({"tune": "vision"}, 12),
        ({"cache_features": False}, 12),
        ({"cache_features": False, "share_images": False}, 60),
    ],
)
def test_how_often_the_tower_sees_an_image(small, keys, passes, tmp_path, monkeypatch):
    seen, encode = [], Llava.encode_images
    monkeypatch.setattr(
        Llava,
        "encode_images",
        lambda *args: seen.extend(args[-1]) or encode(*args),
    )
    train(tmp_path / "run", **small | keys)
    assert len(seen) == passes + (1 if keys.get("share_images", True) else 2)  # and for the self-check
    assert not (tmp_path / "run/_features").exists()


@pytest.mark.parametrize(("batch_size", "accumulation", "workers"), [(1, 3, 0), (7, 1, 0), (4, 2, 1)])
def test_an_image_that_runs_on_into_the_next_batch_is_encoded_once(
    small, batch_size, accumulation, workers, tmp_path, monkeypatch
):
    keys = small | SMOOTH | {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    keys |= {"cache_features": False, "augment": "color"}  # so that features from another epoch would show
    train(tmp_path / "slow", share_images=False, **keys)
    seen, encode = [], Llava.encode_images
    monkeypatch.setattr(Llava, "encode_images", lambda *args: seen.extend(args[-1]) or encode(*args))
    train(tmp_path / "fast", dataloader_num_workers=workers, **keys)
    assert len(seen) == 2 * 6 + 1  # six images in two epochs, and one for the self-check
    assert_same_training(tmp_path / "fast", tmp_path / "slow")


def test_loader_workers_change_nothing(small, tmp_path):
    for workers in (0, 2):
        train(tmp_path / str(workers), dataloader_num_workers=workers, **small)
    assert_same_training(tmp_path / "2", tmp_path / "0")


def test_no_rows_loss_depends_on_its_neighbours(tiny, sample):
    processor, data = prepare(
        model=tiny("llava"), data=[str(sample / "llava_val.json"), str(sample / "oasst.jsonl")], max_examples=3
    )
    model = AutoModelForImageTextToText.from_pretrained(tiny("llava"))
    runner = fast.runner_for(model, processor)
    examples = list(data.splits["train"])

    def loss(rows):
        return runner.run(runner.batcher().batch(rows)).logprobs.sum().item()

    alone = sum(loss([example]) for example in examples)
    assert [loss(examples), loss(examples[::-1])] == pytest.approx([alone] * 2, rel=1e-5)


def test_the_results_report_and_config_of_a_run(small, tmp_path):
    rows = [
        row | {"caption": f"<script>alert(1)</script> {row['caption']}"}
        for row in read(small["data"].with_name("table.json"))
    ]
    keys = {"data": write(tmp_path / "table.json", rows), "image_root": small["data"].parent}
    results = train(tmp_path / "run", **small | keys | {"val_fraction": 0.3, "eval_on_start": True})
    metrics = {f"{when}_{name}" for when in ("baseline", "eval") for name in ("loss", "cider", "bleu4", "rouge_l")}
    assert metrics < results.keys() and results["eval_loss"] < results["baseline_loss"]
    assert (results["train_examples"], results["train_examples_seen"]) == (20, 40)
    page = (tmp_path / "run/report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page
    assert page.count("data:image/jpeg") == len(read(tmp_path / "run/predictions.json")) == 2
    assert YAML(typ="safe").load(tmp_path / "run/config.yaml")["tune"] == ["lora"]
    train(tmp_path / "again", tmp_path / "run/config.yaml", recipe="caption", val_fraction=0.3)
    assert_same_training(tmp_path / "again", tmp_path / "run")


def test_each_part_learns_at_its_own_rate_and_the_rest_stays(tiny, small, tmp_path):
    rates = {"projector_learning_rate": 1e-2, "vision_learning_rate": 1e-3, "language_learning_rate": 1e-4}
    train(
        tmp_path / "run",
        **small | rates,
        tune="projector,vision,language",
        vision_layers=1,
        max_steps=1,
        adam_epsilon=1e-12,
    )
    before, after = (load_weights(name, torch.float32).state_dict() for name in (tiny("llava"), str(tmp_path / "run")))

    def moved(word):  # Adam's first step is the learning rate
        return max(float((after[name] - before[name]).abs().max()) for name in before if word in name)

    assert [moved(word) for word in ("projector", "encoder.layers.1.", "language_model")] == pytest.approx(
        list(rates.values()), rel=0.01
    )
    assert moved("encoder.layers.0.") == moved("encoder.layers.2.") == 0  # LLaVA reads the layer before the last


@pytest.mark.parametrize("tune", ["lora", "projector"])
def test_in_bf16_the_weights_that_learn_stay_fp32(small, tune, tmp_path):
    train(tmp_path / "run", **small, bf16=True, tune=tune)
    kinds = {(tune in name, value.dtype) for name, value in saved_weights(tmp_path / "run").items()}
    assert (True, torch.float32) in kinds <= {(True, torch.float32), (False, torch.bfloat16)}


def test_gradient_checkpointing_changes_nothing_and_the_adapters_learn(small, tmp_path):
    for checkpointing in (False, True):
        train(tmp_path / str(checkpointing), **small, gradient_checkpointing=checkpointing)
    assert_same_training(tmp_path / "True", tmp_path / "False")
    assert all(value.any() for name, value in weights(tmp_path / "True").items() if "lora_B" in name)


def test_qlora(small, tmp_path, capsys):
    pytest.importorskip("bitsandbytes")
    train(tmp_path / "run", **small | {"num_train_epochs": 4}, load_in_4bit=True, tune="lora,projector")
    assert losses(tmp_path / "run")[-1] < 0.8 * losses(tmp_path / "run")[0]
    main(["export", str(tmp_path / "run"), str(tmp_path / "export")])
    assert {value.dtype for value in saved_weights(tmp_path / "export").values()} == {torch.float32}


@pytest.mark.parametrize("text", ["chat", "phi"])
def test_two_phases_reload_with_the_same_logits_before_and_after_merging(tiny, small, text, tmp_path):
    """`chat` has tied embeddings."""
    train(tmp_path / "one", **small | assembled(tiny, text), prompt="Well?")
    held_out = small["data"].with_name("llava_val.json")
    keys = {"model": tmp_path / "one", "tune": "lora,projector", "eval_data": held_out, "max_eval_examples": 1}
    results = train(tmp_path / "two", **small | keys, save_strategy="epoch")
    shutil.rmtree(tmp_path / "one")
    run = (tmp_path / "two").rename(tmp_path / "moved")
    assert read(run / "vlm_hf.json")["prompt"] == "Well?"
    main(
        [
            "eval",
            *flags(
                model=run / "checkpoint-6", data=held_out, max_eval_examples=1, bf16=False, output_dir=tmp_path / "eval"
            ),
        ]
    )
    assert read(tmp_path / "eval/all_results.json")["eval_loss"] == pytest.approx(results["eval_loss"], rel=1e-5)

    main(["export", str(run), str(tmp_path / "export")])
    record = dialogue("<image>What?", "red", images=[held_out.with_name("images") / "scene_1.png"])
    inputs = reference.row(AutoProcessor.from_pretrained(tmp_path / "export"), record)
    torch.save(inputs, tmp_path / "inputs.pt")
    script = "import sys, torch, transformers;"
    script += "model = transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[1]);"
    script += (
        "torch.save(model(**torch.load(sys.argv[2])).logits.detach(), sys.argv[2]); assert 'vlm_hf' not in sys.modules"
    )
    shell(sys.executable, "-c", script, tmp_path / "export", tmp_path / "inputs.pt")
    base = AutoModelForImageTextToText.from_pretrained(run / "base")
    untrained = base(**inputs).logits
    unmerged = PeftModel.from_pretrained(base, run)(**inputs).logits
    torch.testing.assert_close(torch.load(tmp_path / "inputs.pt"), unmerged, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(unmerged, untrained, atol=0.1)


KILLED = """
import os, signal, sys, transformers
from vlm_hf.cli import main
from vlm_hf.training.callbacks import Progress

def step(self, args, state, control, **_):
    if state.global_step == 5:
        os.kill(os.getpid(), signal.SIGKILL)

def save(self, path, whole=transformers.TrainerState.save_to_json):
    whole(self, path)
    if self.global_step == 6:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)

if sys.argv.pop(1) == "mid-run":
    Progress.on_step_end = step
transformers.TrainerState.save_to_json = save
main(sys.argv[1:])
"""


@pytest.mark.parametrize(("when", "tune"), [("mid-run", "lora,projector"), ("mid-save", "projector,language")])
def test_a_killed_run_resumes_to_the_same_weights(small, when, tune, tmp_path, monkeypatch):
    keys = small | {"tune": tune, "save_strategy": "steps", "save_steps": 2, "cache_features": False}
    train(tmp_path / "unbroken", **keys)
    words = flags(
        **{key: value for key, value in (QUICK | keys).items() if key != "recipe"}, output_dir=tmp_path / "run"
    )
    assert (
        shell(sys.executable, "-c", KILLED, when, "train", "caption", *words, check=False).returncode == -signal.SIGKILL
    )
    with pytest.raises(UserError, match=r"unfinished run with other settings \(learning_rate\)"):
        train(tmp_path / "run", **keys, learning_rate=1)
    with pytest.raises(UserError, match="on other data"):
        train(tmp_path / "run", **keys | {"data": small["data"].with_name("captions_val.json")})
    opened, open_image = [], sequences.open_image
    monkeypatch.setattr(sequences, "open_image", lambda path, key: opened.append(path) or open_image(path, key))
    train(tmp_path / "run", **keys)
    assert len(opened) == 3 + 4  # the self-check, then two steps of two images; the skipped step is not decoded
    assert losses(tmp_path / "run") == losses(tmp_path / "unbroken")
    assert distance(weights(tmp_path / "run"), weights(tmp_path / "unbroken")) == 0


def test_ctrl_c_saves_a_checkpoint_and_the_baseline_survives(small, tmp_path, monkeypatch):
    keys = small | {"eval_on_start": True, "val_fraction": 0.1}
    unbroken = train(tmp_path / "unbroken", **keys)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Progress, "on_step_begin", lambda self, args, state, control, **_: signal.raise_signal(signal.SIGINT)
        )
        train(tmp_path / "run", **keys)
    assert (tmp_path / "run/checkpoint-1").is_dir()
    assert train(tmp_path / "run", **keys)["baseline_loss"] == unbroken["baseline_loss"]
    assert_same_training(tmp_path / "run", tmp_path / "unbroken")


def test_a_folder_is_never_silently_overwritten(small, tmp_path):
    run = tmp_path / "run"
    train(run, **small)
    (run / "notes.txt").write_text("mine")
    before = weights(run)
    written = (run / "adapter_model.safetensors").stat().st_mtime_ns
    train(run, **small)
    assert (run / "adapter_model.safetensors").stat().st_mtime_ns == written
    for keys, message in [
        ({"lora_r": 2}, r"finished run with other settings \(lora_r\)"),
        ({"overwrite": True, "data": "no.json"}, "no such file"),
        ({"overwrite": True, "model": run}, "lies in output_dir"),
    ]:
        with pytest.raises(UserError, match=message):
            train(run, **small | keys)
    assert distance(weights(run), before) == 0
    train(run, **small, tune="projector", overwrite=True)
    assert not (run / "adapter_config.json").exists() and (run / "notes.txt").exists()
    with pytest.raises(UserError, match="not from a run"):
        train(shutil.copytree(small["model"], tmp_path / "theirs"), **small, overwrite=True)


def test_overwrite_keeps_the_old_run_until_the_new_one_has_taken_a_step(small, tmp_path):
    train(tmp_path, **small)
    before = weights(tmp_path)
    with pytest.raises(UserError, match="needs validation data"):
        train(tmp_path, **small, overwrite=True, eval_strategy="epoch", tune="projector")
    assert distance(weights(tmp_path), before) == 0 and read(tmp_path / "_run.json")["finished"]


def test_two_runs_cannot_work_in_one_folder(small, tmp_path, monkeypatch):
    monkeypatch.setattr(Progress, "on_step_end", lambda *_, **__: train(tmp_path / "run", **small, lora_r=2))
    with pytest.raises(UserError, match="Another run is at work"):
        train(tmp_path / "run", **small)


def test_an_edited_file_is_not_the_finished_run(small, tmp_path):
    rows = read(small["data"].with_name("table.json"))
    keys = small | {"data": write(tmp_path / "table.json", rows), "image_root": small["data"].parent}
    train(tmp_path / "run", **keys)
    write(tmp_path / "table.json", rows[1:])
    with pytest.raises(UserError, match=r"other settings \(data\)"):
        train(tmp_path / "run", **keys)


def test_resuming_from_the_last_checkpoint_takes_no_step_and_spares_the_users_files(small, tmp_path):
    keys = small | {"max_steps": 2, "save_strategy": "steps", "lr_scheduler_type": "constant"}
    loss = train(tmp_path, **keys)["train_loss"]
    before = weights(tmp_path)
    write(tmp_path / "_run.json", read(tmp_path / "_run.json") | {"finished": False})
    (tmp_path / "checkpoint-1.tar.gz").touch()
    shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "checkpoint-best")
    assert train(tmp_path, **keys)["train_loss"] == pytest.approx(loss, rel=1e-3)
    assert distance(weights(tmp_path), before) == 0 and (tmp_path / "checkpoint-1.tar.gz").exists()


def test_a_diverged_run_stops(small, tmp_path):
    with pytest.raises(UserError, match="The loss was nan.*learning_rate"):
        train(tmp_path, **small, tune="language", learning_rate=1e30)


def test_a_model_is_asked_as_it_was_trained(small, tmp_path, capsys):
    keys = small | {"max_examples": 1, "max_steps": 40, "tune": "language", "save_strategy": "steps"}
    train(tmp_path, **keys, caption_template="<image>Caption:")
    capsys.readouterr()
    main(
        ["predict", "--model", str(tmp_path / "checkpoint-40"), str(small["data"].with_name("images") / "scene_1.png")]
    )
    assert capsys.readouterr().out.strip() == read(small["data"])["annotations"][0]["caption"]


def test_the_best_checkpoint_is_the_one_that_is_saved_and_reported(small, tmp_path):
    keys = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "val_fraction": 0.1}
    keys |= {
        "load_best_model_at_end": True,
        "greater_is_better": True,
        "prediction_loss_only": True,
        "tune": "language",
    }
    results = train(tmp_path / "run", **small | keys, eval_on_start=True)
    state = read(tmp_path / "run/trainer_state.json")
    assert state["best_global_step"] < state["global_step"] and results["eval_loss"] == pytest.approx(
        state["best_metric"]
    )


def test_a_finished_run_is_known_by_its_examples_and_not_by_file_dates(tiny, tmp_path):
    rows = [{"image": photo(tmp_path / f"{n}.png", seed=n).name, "caption": f"scene {n}"} for n in range(3)]
    keys = {"model": tiny("llava"), "data": write(tmp_path / "table.json", rows)}
    results = train(tmp_path / "run", **keys)
    write(tmp_path / "table.json", rows)
    assert train(tmp_path / "run", **keys) == results
    photo(tmp_path / "0.png", seed=9)
    with pytest.raises(UserError, match=r"other settings \(data\)"):
        train(tmp_path / "run", **keys)


def test_eval_says_how_many_of_its_examples_the_run_was_trained_on(small, tmp_path, capsys):
    train(tmp_path, **small, max_steps=1)
    main(["eval", *flags(model=tmp_path, data=small["data"], max_examples=40, prediction_loss_only=True)])
    assert "30 of these 40 examples" in capsys.readouterr().err


def test_an_empty_output_dir_is_refused():
    with pytest.raises(SystemExit, match="output_dir"):
        main(["train", "caption", "--data", "table.csv", "--output_dir", ""])
