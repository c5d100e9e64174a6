"""An environment for each peer that asks for another version of transformers. The other peers run in ours."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from vlm_hf.errors import UserError


@dataclass(frozen=True)
class Peer:
    requirement: str
    python: str = sys.executable


PEERS = {
    "swift": Peer("ms-swift==4.6.0"),
    "llamafactory": Peer("llamafactory==0.9.5", "python3.12"),  # the PyAV that it allows has no wheel for 3.15
}


def peer_python(name: str, folder: Path) -> Path:
    """Install the peer on our version of torch, unless that is done, and return its interpreter."""
    peer = PEERS[name]
    wanted = [peer.requirement, _as_installed("torch"), _as_installed("torchvision")]
    environment = folder / name
    python = environment / "bin" / "python"
    done = environment / "installed"
    if done.exists() and done.read_text().split() == wanted:
        return python
    if not shutil.which(peer.python):
        raise UserError(f"{name} needs {peer.python} on the PATH. Install it, or leave {name} out of --peers.")
    print(f"Installing {peer.requirement} into {environment}", flush=True)
    create = [peer.python, "-m", "venv", "--clear", str(environment)]
    install = [str(python), "-m", "pip", "install", "--quiet", *wanted]
    for command in (create, install):
        if subprocess.run(command).returncode:
            raise UserError(f"{name} could not be installed. Mend the cause above, or leave it out of --peers.")
    done.write_text(" ".join(wanted))
    return python


def _as_installed(package: str) -> str:
    """Return a requirement for our version of a package, without a build's label such as +cpu, which PyPI lacks."""
    release = version(package).partition("+")[0]
    return f"{package}=={release}"
