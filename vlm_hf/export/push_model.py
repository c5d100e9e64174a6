"""A run's model to the Hub, without its data, its report, any local path or any file that it did not write."""

import logging
import shutil
import tempfile
from pathlib import Path

from huggingface_hub import HfApi

from vlm_hf.export.public_names import scrub_paths
from vlm_hf.export.push_dataset import claim_repo
from vlm_hf.files import RESULTS, cache_dir, read_json
from vlm_hf.hub import hub_errors
from vlm_hf.modeling.loading import BASE, MODEL_FILES
from vlm_hf.modeling.run_file import RunFile, read_run_file
from vlm_hf.own_files import OwnFiles
from vlm_hf.reports import render
from vlm_hf.reports.summary import score_rows

log = logging.getLogger(__name__)

# What an earlier push may have left of another model.
STALE = ["*.safetensors", "*.safetensors.index.json", "adapter_*.json", "config.json", f"{BASE}/*"]


def push_model(run: Path, repo: str, public: bool, revision: str | None = None) -> str:
    """Upload a run's model and a card to the branch `revision`, which is made if need be. Return the model's URL."""
    url = claim_repo(repo, "model", public)
    api = HfApi()
    with hub_errors(repo), tempfile.TemporaryDirectory(dir=cache_dir("push")) as scratch:
        staged = Path(scratch)
        for name in _model_files(run):
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".safetensors"):
                (staged / name).symlink_to((run / name).resolve())
            else:
                shutil.copyfile(run / name, staged / name)
        scrub_paths(staged)
        (staged / "README.md").write_text(_card(run, url.repo_id), encoding="utf-8")
        if revision and not revision.startswith("refs/"):  # a pull request is not a branch
            api.create_branch(url.repo_id, branch=revision, exist_ok=True)
        api.upload_folder(
            repo_id=url.repo_id,
            folder_path=staged,
            revision=revision,
            delete_patterns=STALE,
            commit_message="Add the trained model",
        )
    return str(url)


def _model_files(run: Path) -> list[str]:
    """List the weights and the processor's files that a run wrote, relative to its folder."""
    own = OwnFiles(run)
    others = [name for name in own.foreign() if _is_model_file(name)]
    if not own.exists():  # a run from before such lists were kept, whose files are known only by their names
        return others
    for name in others:
        log.warning(f"{run / name} is not pushed, because the run did not write it or it has been changed since.")
    return [name for name in own.files() if _is_model_file(name)]


def _is_model_file(name: str) -> bool:
    first_part = Path(name.removeprefix(f"{BASE}/")).parts[0]
    return bool(MODEL_FILES.fullmatch(first_part))


def _card(run: Path, repo: str) -> str:
    run_file = read_run_file(str(run)) or RunFile()
    needs_prompt = not run_file.has_captions and run_file.question is None
    scores = score_rows(read_json(run / RESULTS))
    return render("model_card.md", repo=repo, scores=scores, needs_prompt=needs_prompt)
