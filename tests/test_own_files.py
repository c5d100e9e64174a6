import os
import shutil
import sys
import threading
from pathlib import Path

import pytest
from runs import shell

from vlm_hf.errors import UserError
from vlm_hf.files import atomic_folder, locked
from vlm_hf.own_files import OWN_FILES, OwnFiles


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != OWN_FILES]
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def add(folder, files, **options):
    with OwnFiles(folder).adding(**options) as draft:
        put(draft, files)


def test_only_our_files_are_replaced_or_removed_also_in_a_copy(tmp_path):
    add(tmp_path / "first", {"a": "1", "deep/b": "1", "deep/er/c": "1", "edited": "1"})
    folder = shutil.copytree(tmp_path / "first", tmp_path / "out")
    mine = {"deep/mine": "mine", "edited": "2"}
    put(folder, mine)
    add(folder, {"a": "new"}, replace_all=True)
    assert contents(folder) == mine | {"a": "new"}
    assert not (folder / "deep/er").exists()
    OwnFiles(folder).remove()
    assert contents(folder) == mine
    assert not OwnFiles(folder).exists()


@pytest.mark.parametrize("name", ["a", "a/inside", "deep", "deep/b", OWN_FILES])
def test_a_users_file_in_the_way_is_refused_before_anything_changes(name, tmp_path):
    put(tmp_path, {name: "{}"})
    with pytest.raises(UserError, match=f"holds {name}, which vlm-hf did not write"):
        add(tmp_path, {"0": "1", "a": "1", "deep/b": "1"})
    assert (tmp_path / name).read_text() == "{}"
    assert os.listdir(tmp_path) == [name.split("/")[0]]


def test_a_link_to_a_folder_is_not_entered(tmp_path):
    add(tmp_path / "out", {"deep/b": "1"})
    (tmp_path / "out/deep").rename(tmp_path / "elsewhere")
    (tmp_path / "out/deep").symlink_to(tmp_path / "elsewhere")
    OwnFiles(tmp_path / "out").remove()
    assert contents(tmp_path / "elsewhere") == {"b": "1"}


def test_a_claim_covers_what_a_library_writes_until_it_is_settled(tmp_path):
    own = OwnFiles(tmp_path)
    own.claim("whole", "cut")
    put(tmp_path, {"whole/a": "1", "cut/a": "1"})
    own.settle("whole")
    put(tmp_path, {"whole/mine": "mine"})
    aside = OwnFiles(tmp_path / "aside")
    own.move_to(aside)
    assert contents(tmp_path) == {"whole/mine": "mine", "aside/whole/a": "1", "aside/cut/a": "1"}
    aside.move_to(own, "whole")
    assert own.files() == ["whole/a"]
    with pytest.raises(UserError, match="whole/mine"):
        own.claim("whole")


def test_a_stop_between_two_moves_leaves_every_file_ours(tmp_path, monkeypatch):
    add(tmp_path, {"a": "1", "b": "1", "index": "1"})
    replace = Path.replace

    def stop_at_b(path, target):
        if path.name == "b":
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", stop_at_b)
    with pytest.raises(KeyboardInterrupt):
        add(tmp_path, {"a": "2", "b": "2", "index": "2"}, last="index")
    assert contents(tmp_path) == {"a": "2", "b": "1"}
    assert OwnFiles(tmp_path).foreign() == []


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_writers_draft_goes_and_a_users_neighbours_stay(exists, tmp_path):
    mine = {".out.lock": "mine", ".out.draft/a": "mine", ".out.replaced/a": "mine", ".out.draft-1/a": "mine"}
    put(tmp_path, mine)
    if exists:
        (tmp_path / "out/lost+found").mkdir(parents=True)
    script = "import os, pathlib, sys; from vlm_hf.files import atomic_folder\n"
    script += "with atomic_folder(pathlib.Path(sys.argv[1])) as draft: (draft / 'half').touch(); os._exit(0)"
    shell(sys.executable, "-c", script, tmp_path / "out")
    assert list(tmp_path.rglob("half"))
    with locked(tmp_path / "out"), atomic_folder(tmp_path / "out") as draft:
        put(draft, {"a": "1"})
    assert contents(tmp_path) == mine | {"out/a": "1"}


def test_a_lock_keeps_a_second_writer_out_and_leaves_no_file(tmp_path):
    with locked(tmp_path / "out"), pytest.raises(BlockingIOError), locked(tmp_path / "out", wait=False):
        pass
    assert not os.listdir(tmp_path)


def test_a_writer_says_that_it_waits_and_then_gets_the_lock(tmp_path, monkeypatch):
    said = []
    is_waiting = threading.Event()
    monkeypatch.setattr("vlm_hf.files.log.info", lambda text: (said.append(text), is_waiting.set()))

    def write():
        with locked(tmp_path / "out"):
            said.append("second")

    second = threading.Thread(target=write)
    with locked(tmp_path / "out"):
        second.start()
        is_waiting.wait(60)
        said.append("first")
    second.join()
    assert said == [f"Waiting for another process, which is writing {tmp_path / 'out'}.", "first", "second"]
