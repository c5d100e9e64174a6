"""What commit 93e15ab stored for its users still opens whole, gives the same figures, and resumes.

write_archive.py made the archive, and has the commands that are run again here.
"""

import hashlib
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hub_server import USER, HubServer, Repo
from runs import distance, losses, prepare, read, saved_weights, shell, write
from safetensors.torch import load_file

from vlm_hf import load_prepared
from vlm_hf.cli import main
from vlm_hf.errors import UserError
from vlm_hf.modeling.merging import load_merged

ARCHIVE = Path(__file__).with_name("93e15ab.tar.xz")
REPO = f"{USER}/released"
ONE_STEP = ["--max_steps", "1", "--use_cpu", "true", "--bf16", "false", "--dataloader_num_workers", "0"]


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpack the archive into the working directory, and return the figures that it records."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    home = read("expected.json")["home"]
    # An adapter names its base by an absolute path. Prepared folders are left to find their images themselves.
    for path in [tmp_path / "expected.json", *tmp_path.rglob("adapter_config.json")]:
        path.write_text(path.read_text().replace(home, str(tmp_path)))
    return read("expected.json")


def run(expected, name):
    main(expected["commands"][name].split())


def assert_same_losses(folder, recorded):
    results = read(Path(folder) / "all_results.json")
    names = [name for name in recorded if "_loss" in name]
    assert names
    assert {name: results[name] for name in names} == pytest.approx({name: recorded[name] for name in names}, rel=1e-4)


@pytest.mark.parametrize("folder", ["prepared", "prepared_masks"])
def test_a_prepared_folder_opens_whole(expected, folder):
    splits = load_prepared(folder)
    assert splits.keys() == expected[folder].keys()
    for name, rows in expected[folder].items():
        assert splits[name].select_columns(list(rows[0])).to_list() == rows


def test_a_prepared_folder_mixes_with_new_data(expected, tmp_path):
    new = write(tmp_path / "new.json", [{"question": "How many?", "answers": ["2", "two", "2"]}])
    words = expected["commands"]["train on prepared"].split()
    model = words[words.index("--model") + 1]
    main(["prepare", "--model", model, "--data", "prepared", str(new), "--output_dir", "mixed"])
    mixed = load_prepared("mixed")["train"]
    old_rows = expected["prepared"]["train"]
    assert list(mixed["input_ids"])[:-1] == [row["input_ids"] for row in old_rows]
    assert list(mixed["references"]) == [[]] * len(old_rows) + [["2", "two", "2"]]
    assert list(mixed["media_kinds"]) == [["image"] * len(images) for images in mixed["images"]]


def test_a_prepared_folder_trains_to_the_same_losses(expected):
    run(expected, "train on prepared")
    assert_same_losses("out", expected["train on prepared"])


def test_a_prepared_folder_with_boxes_and_masks_trains_to_the_same_baseline(expected):
    main(["train", "ground", "--model", "grounded_run", "--data", "prepared_masks", "--output_dir", "out"] + ONE_STEP)
    baseline = read("out/all_results.json")["baseline_loss"]
    assert baseline == pytest.approx(expected["eval grounded_run"]["eval_loss"], rel=1e-4)


def test_a_pushed_dataset_trains_to_the_same_losses(expected, tmp_path):
    pushed = tmp_path / "pushed"
    files = {str(path.relative_to(pushed)): path.read_bytes() for path in pushed.rglob("*") if path.is_file()}
    repo = Repo("dataset", REPO)
    repo.lfs = {hashlib.sha256(data).hexdigest(): data for name, data in files.items() if name.endswith(".parquet")}
    repo.commit(files)
    command = expected["commands"]["train on prepared"].replace("--data prepared", f"--data {REPO}")
    with HubServer() as hub:
        hub.repos["dataset", REPO] = repo
        shell(sys.executable, "-m", "vlm_hf", *command.split(), env=hub.env(tmp_path / "home"))
    assert_same_losses("out", expected["train on prepared"])


@pytest.mark.parametrize("folder", ["lora_run", "grounded_run"])
def test_a_finished_run_gives_the_same_losses_and_answers(expected, folder, capsys):
    run(expected, f"eval {folder}")
    assert_same_losses("out", expected[f"eval {folder}"])
    capsys.readouterr()
    run(expected, f"predict {folder}")
    assert capsys.readouterr().out.splitlines()[0] == expected[f"predict {folder}"].splitlines()[0]


def test_a_config_that_names_no_mask_head_keeps_the_linear_match(expected):
    model = load_merged("grounded_run")
    assert "head" not in model.config.grounding
    assert {name for name, _ in model.grounding.named_children()} == {"tokens", "regions", "sam", "prompts", "match"}
    with pytest.raises(UserError, match="has the mask head linear"):
        prepare(model="grounded_run", data="prepared_masks", mask_head="match")


def test_a_finished_run_is_the_start_of_another(expected):
    main(["train", "instruct", "--model", "lora_run", "--data", "prepared", "--output_dir", "out"] + ONE_STEP)
    baseline = read("out/all_results.json")["baseline_loss"]
    assert baseline == pytest.approx(expected["eval lora_run"]["eval_loss"], rel=1e-4)


def test_an_unfinished_run_resumes_to_the_same_weights(expected):
    run(expected, "unfinished run")
    np.testing.assert_allclose(losses("unfinished_run"), expected["unfinished run"]["losses"], rtol=1e-4)
    assert_same_losses("unfinished_run", expected["unfinished run"])
    assert distance(saved_weights("unfinished_run"), load_file("resumed.safetensors")) < 1e-4


def test_max_tiles_stays_without_effect_on_data_for_which_the_release_ignored_it(tiny, sample, tmp_path):
    _, data = prepare(tmp_path / "out", model=tiny("llava_next"), data=sample / "captions_val.json")
    manifest = read(tmp_path / "out/prepared.json")
    manifest["image_settings"]["max_tiles"] = 2
    write(tmp_path / "out/prepared.json", manifest)
    assert prepare(model=tiny("llava_next"), data=tmp_path / "out")[1].manifest.examples == data.manifest.examples
    with pytest.raises(UserError, match="another image setting"):
        prepare(model=tiny("llava_next"), data=tmp_path / "out", max_tiles=3)
