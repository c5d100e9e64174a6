"""Real ranks, real DeepSpeed, fp32, against one process at the same global batch."""

import functools
import socket
import sys

import pytest
from runs import QUICK, ROOT, SMOOTH, assert_same_training, dialogue, flags, photo, read, shell, train, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed on Linux only")

TUNED = {
    "llava": "projector,lora",
    "ovis": "projector,vision,language",
    "instructblip_t5": "projector",
    "smolvlm": "lora",
}


@pytest.fixture(scope="module")
def alone(tiny, tmp_path_factory):
    """A model's settings, and its run in one process."""
    folder = tmp_path_factory.mktemp("alone")
    images = [photo(folder / f"{seed}.png", (40 + 30 * seed, 40), seed) for seed in range(4)]
    # With one example a micro-batch, a rank often holds only text, and in an epoch's last step nothing at all.
    pictures = [dialogue("<image>What is it?", "a red circle " * n + "yes", images=[images[n % 2]]) for n in range(4)]
    texts = [dialogue(f"What is {n}?", "blue " * n + "no") for n in range(5)]
    held_out = [dialogue("<image>Which?", "left", images=[image]) for image in images[2:]]
    keys = {
        "data": write(folder / "train.json", pictures + texts),
        "num_train_epochs": 2,
        "max_new_tokens": 4,
        **SMOOTH,
    }
    keys["eval_data"] = [write(folder / "seen.json", held_out), write(folder / "text.json", texts[:1] * 3)]
    keys |= {"eval_on_start": True, "per_device_eval_batch_size": 1}

    @functools.cache
    def of(name):
        model = {"vision_model": tiny("clip"), "text_model": tiny("chat")} if name == "llava" else {"model": tiny(name)}
        settings = keys | model | {"tune": TUNED[name]}
        train(folder / name, **settings, per_device_train_batch_size=4)
        return settings, folder / name

    return of


def launch(launcher, folder, script=ROOT / "recipes/instruct.py", check=True, **keys):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = {
        "deepspeed": f"deepspeed --num_accelerators 2 --master_port {port}",
        "torchrun": f"torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}",
    }[launcher]
    keys = QUICK | keys | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "output_dir": folder}
    env = {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    return shell(*command.split(), script, *flags(**keys), env=env, check=check)


def assert_same_results(run, other):
    assert_same_training(run, other)
    ours, theirs = (
        {k: v for k, v in read(folder / "all_results.json").items() if "train_" not in k} for folder in (run, other)
    )
    assert ours == pytest.approx(theirs, rel=1e-4) and "eval_text_loss" in ours
    assert read(run / "predictions.json") == read(other / "predictions.json")


@pytest.mark.parametrize(
    ("name", "launcher", "zero"),
    [
        ("llava", "deepspeed", None),  # that launcher's default, ZeRO-2
        ("llava", "deepspeed", "zero3"),
        ("llava", "torchrun", None),
        ("smolvlm", "torchrun", "zero1"),
        ("smolvlm", "torchrun", "zero3_offload"),
        ("ovis", "torchrun", "zero3"),
        ("instructblip_t5", "torchrun", "zero3"),
    ],
)
def test_two_ranks_equal_one_process(alone, name, launcher, zero, tmp_path):
    keys, single = alone(name)
    launch(launcher, tmp_path, **keys, **({"deepspeed": zero} if zero else {}), save_strategy="epoch")
    assert_same_results(tmp_path, single)
    assert bool(list(tmp_path.glob("checkpoint-6/global_step6/*rank_1*"))) == bool(zero or launcher == "deepspeed")


def test_zero3_partitions_the_model_and_resumes_after_a_kill(alone, tmp_path):
    keys, single = alone("llava")
    (tmp_path / "killed.py").write_text(
        "import os, runpy\n"
        "from vlm_hf.training.callbacks import Progress\n"
        "def step(self, args, state, control, model, **_):\n"
        "    assert all(weight.ds_tensor.numel() <= weight.ds_numel // 2 + 1 for weight in model.parameters())\n"
        "    if state.global_step == 5: os.kill(os.getpid(), 9)\n"
        "Progress.on_step_end = step\n"
        f"runpy.run_path({str(ROOT / 'recipes/instruct.py')!r}, run_name='__main__')\n"
    )
    keys = keys | {"deepspeed": "zero3", "save_strategy": "steps", "save_steps": 2}
    assert "SIGKILL" in launch("torchrun", tmp_path / "run", tmp_path / "killed.py", check=False, **keys).stderr
    assert "checkpoint-4" in launch("torchrun", tmp_path / "run", **keys).stderr
    assert_same_results(tmp_path / "run", single)
