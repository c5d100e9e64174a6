"""A run's folder: claimed, resumed or left alone, and never mixed with another run's or the user's files."""

import itertools
import logging
import os
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from ruamel.yaml import YAML

from vlm_hf.data.trained_on import TRAINED_ON
from vlm_hf.errors import UserError
from vlm_hf.evaluation.predictions import have_same_answers
from vlm_hf.files import (
    COCO_RESULTS,
    PREDICTION_LINES,
    REPORT_PAGE,
    RESULTS,
    RUN_FILE,
    RUN_STATE,
    TRAINER_STATE,
    entries_of,
    read_json,
    write_json,
)
from vlm_hf.modeling.loading import BASE, BASE_MARK, CHECKPOINT, MODEL_FILES
from vlm_hf.own_files import OwnFiles
from vlm_hf.training.run_state import FORMAT_VERSION, RunState, binding_settings

log = logging.getLogger(__name__)

FEATURES = "_features"
CONFIG = "config.yaml"
BASELINE = "baseline_predictions.jsonl"
REMEDY = "Choose another output_dir, or replace it with --overwrite."

# Programs look for these by name, so a run is refused if a user's file has one of the names.
FIXED_FILES = re.compile(
    rf"{MODEL_FILES.pattern}|{re.escape(TRAINED_ON)}|training_args\.bin|(trainer_state|all_results|predictions)\.json"
    r"|(baseline_)?predictions\.jsonl"
)
CHECKPOINT_FILES = re.compile(
    rf"{FIXED_FILES.pattern}|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth"
    r"|global_step\d+|latest|zero_to_fp32\.py"
)
# Other commands keep their files on the same list, so a run's are those on the list that have one of these names.
RUN_FILES = re.compile(rf"{FIXED_FILES.pattern}|{CHECKPOINT.pattern}|{BASE}|config(\.\d+)?\.yaml|report(\.\d+)?\.html")
FEATURE_CACHE = re.compile(r"[0-9a-f]{16}")
SET_ASIDE = re.compile(r"\.replaced-[0-9a-f]{32}|_replaced")  # the second name is format 1's
DISCARDED = re.compile(r"\.discarded-[0-9a-f]{32}")
# What a run's version of each file holds. Where there is no list, it tells that from a user's file of the same name.
TELLTALES = {
    CONFIG: rb"(?m)^overwrite: false$",
    REPORT_PAGE: rb"Content-Security-Policy.*\s*<title>Run ",
    RESULTS: rb'"train_examples_seen"',
    TRAINER_STATE: rb'"log_history"',
    COCO_RESULTS: rb'^\[\s*\{\s*"(image_)?id"',
}


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


class RunFolder:
    """Only the first rank may call the methods that change the folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.own = OwnFiles(path)

    def state(self) -> RunState | None:
        """Return the state of the run in the folder, or None if no run has written one."""
        try:
            state = RunState.model_validate_json((self.path / RUN_STATE).read_bytes())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
            return None
        if state.format_version > FORMAT_VERSION:
            raise UserError(f"{self.path} holds a run of a newer vlm_hf. Upgrade, or choose another output_dir.")
        return state

    def record(self, state: RunState) -> None:
        write_json(self.path / RUN_STATE, state.model_dump(mode="json", exclude_unset=True))

    def earlier_run(self, wanted: RunState, overwrite: bool) -> RunState | None:
        """Return the state of this same run, if the folder holds any of its work. Refuse if it holds something else."""
        earlier = self.state()
        if earlier is None:
            self._require_no_model()
            return None
        if overwrite or not (earlier.finished or earlier.trained or self.checkpoints()):
            return None
        changed = earlier.changes(wanted)
        if changed:
            kind = "a finished" if earlier.finished else "an unfinished"
            raise UserError(f"{self.path} holds {kind} run with other settings ({', '.join(changed)}). {REMEDY}")
        return earlier if earlier.finished or self.checkpoints() else None

    def _require_no_model(self) -> None:
        taken = self._names(FIXED_FILES)
        if self.own.files(RUN_FILE) and not self._names(re.compile(r".*\.safetensors")):
            return  # a run was killed before it wrote its state
        if os.path.lexists(self.path / RUN_STATE):
            taken.append(RUN_STATE)
        if taken:
            raise UserError(f"{self.path} holds {taken[0]}, which is not from a run. Choose another output_dir.")

    def require_room(self) -> None:
        """Refuse now, and not at the end of the run, if the model or its results would replace a user's file."""
        if os.path.lexists(self.path / RUN_STATE) and not self.state():
            raise UserError(f"{self.path} holds {RUN_STATE}, which is not from a run. Choose another output_dir.")
        self.own.require_free(*self._names(FIXED_FILES))

    def free_name(self, name: str) -> str:
        """Return `name` for a file that only people read, or `report.1.html` and so on if the user has taken it."""
        stem, suffix = os.path.splitext(name)
        candidates = itertools.chain([name], (f"{stem}.{number}{suffix}" for number in itertools.count(1)))
        return next(each for each in candidates if not (self.path / each).is_dir() and not self.own.foreign(each))

    def remove_features(self) -> None:
        for cache in self._names(FEATURE_CACHE, FEATURES):
            shutil.rmtree(self.path / cache, ignore_errors=True)
        with suppress(OSError):  # it is gone already, or holds something else
            (self.path / FEATURES).rmdir()

    def _names(self, pattern: re.Pattern, inside: str = "") -> list[str]:
        """The entries of the folder, or of one inside it, that match `pattern`, relative to the folder."""
        return [os.path.join(inside, name) for name in entries_of(self.path / inside) if pattern.fullmatch(name)]

    # Checkpoints

    def checkpoints(self) -> list[Path]:
        """Return the run's whole checkpoints, oldest first."""
        found = [self.path / name for name in self._names(CHECKPOINT) if self.own.files(f"{name}/{TRAINER_STATE}")]
        return sorted((path for path in found if _saved_step(path) is not None), key=step_of)

    def remove_broken_checkpoints(self) -> None:
        whole = {checkpoint.name for checkpoint in self.checkpoints()}
        for name in set(self._names(CHECKPOINT)) - whole:
            self.own.remove(name)

    def require_room_for_checkpoints(self, steps: range) -> None:
        for name in self._names(CHECKPOINT):
            if step_of(Path(name)) in steps:
                self.own.require_free(f"{name}/{TRAINER_STATE}", *self._names(CHECKPOINT_FILES, name))

    def begin_checkpoint(self, name: str) -> list[str]:
        """Make ready for Trainer to write a checkpoint. Returns the user's files in it, which it will not touch."""
        self.own.require_free(*self._names(CHECKPOINT_FILES, name))
        theirs = self.own.foreign(name)
        if not theirs:
            self.own.claim(name)
        return theirs

    def end_checkpoint(self, name: str, theirs: list[str]) -> None:
        if theirs:
            self.own.settle(*set(self.own.foreign(name)) - set(theirs))
        else:
            self.own.settle(name)

    # Replacing a run

    def set_aside(self) -> None:
        """Move the earlier run to a hidden folder, where it stays until the new one has taken a step."""
        aside = RunFolder(self.path / f".replaced-{uuid.uuid4().hex}")
        aside.path.mkdir(parents=True)
        self._move_run_to(aside)
        if self.state():  # it goes last, to show that all has gone
            (self.path / RUN_STATE).rename(aside.path / RUN_STATE)
        else:
            write_json(aside.path / RUN_STATE, None)

    def put_back(self) -> None:
        """Undo `set_aside`, and remove what the new run has written."""
        for aside in self._set_aside_folders():
            aside.list_unlisted_run()
            if (aside.path / RUN_STATE).exists():
                self._remove_run()
                if aside.state():
                    (aside.path / RUN_STATE).replace(self.path / RUN_STATE)
                (aside.path / RUN_STATE).unlink(missing_ok=True)
            aside._move_run_to(self)
            with suppress(OSError):  # format 1 may have put a user's file there
                aside.path.rmdir()

    def discard_earlier(self) -> None:
        """Remove the run that was set aside. It is renamed first, so that a kill cannot leave half to be put back."""
        for aside in self._set_aside_folders():
            if aside.path.name.startswith("."):
                aside.path.rename(self.path / f".discarded-{uuid.uuid4().hex}")
        for name in self._names(DISCARDED):
            shutil.rmtree(self.path / name)

    def _set_aside_folders(self) -> list["RunFolder"]:
        folders = [RunFolder(self.path / name) for name in self._names(SET_ASIDE)]
        return [folder for folder in folders if folder.path.name.startswith(".") or folder.state()]

    def _move_run_to(self, other: "RunFolder") -> None:
        names = self._names(RUN_FILES)
        if names:
            self.own.move_to(other.own, *names)

    def _remove_run(self) -> None:
        names = self._names(RUN_FILES)
        if names:
            self.own.remove(*names)
        self.remove_features()
        if self.state():
            (self.path / RUN_STATE).unlink()

    # Runs without a list

    def list_unlisted_run(self) -> None:
        """List the files of a run in format 1, or of one copied without its list. Doubtful ones stay the user's."""
        state = self.state()
        if state is None or (state.listed and self.own.exists()):
            return
        names = [name for name in self._names(FIXED_FILES) if name not in (*TELLTALES, PREDICTION_LINES)]
        if have_same_answers(self.path / PREDICTION_LINES, self.path / COCO_RESULTS):  # or `predict` wrote it
            names.append(PREDICTION_LINES)
        names += [name for name, telltale in TELLTALES.items() if _holds(self.path / name, telltale)]
        marks = self._names(BASE_MARK, BASE)
        if marks:
            names += marks + self._names(MODEL_FILES, BASE)
        for name in self._names(CHECKPOINT):
            names += self._files_of_unlisted_checkpoint(name, state)
        self.own.settle(*names)
        if CONFIG in names and not state.resolved:
            state.resolved = binding_settings(YAML(typ="safe", pure=True).load(self.path / CONFIG))
        self.record(state.model_copy(update={"listed": True}))

    def _files_of_unlisted_checkpoint(self, name: str, state: RunState) -> list[str]:
        step = _saved_step(self.path / name)
        was_cut_short = step is None and not state.finished
        if step != step_of(Path(name)) and not was_cut_short:
            return []
        card = f"{name}/README.md"
        cards = [card] if _holds(self.path / card, rb"library_name: peft") else []
        return self._names(CHECKPOINT_FILES, name) + cards


def _saved_step(checkpoint: Path) -> int | None:
    """Trainer writes its state last, so a checkpoint that was cut short has none that can be read."""
    try:
        return read_json(checkpoint / TRAINER_STATE)["global_step"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _holds(file: Path, pattern: bytes) -> bool:
    return file.is_file() and bool(re.search(pattern, file.read_bytes()))
