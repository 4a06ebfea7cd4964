"""Install navgpt_lite into .venv, train on synthetic scenes, score the model and map a new scene.

python tools/quickstart.py
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin")
RUN = "runs/quickstart"


def run(*command: str | Path) -> None:
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(status)


if __name__ == "__main__":
    if not (SCRIPTS / "activate").exists():  # Windows cannot replace a python.exe that is running
        run(sys.executable, "-m", "venv", ".venv")
    run(SCRIPTS / "python", "-m", "pip", "install", "--quiet", "-e", ".[dev]")
    navgpt_lite = SCRIPTS / "navgpt-lite"
    if not (ROOT / RUN / "navgpt_lite.json").exists():
        run(navgpt_lite, "train", "recipes/quickstart.yaml")
    run(navgpt_lite, "evaluate", RUN, "--data", f"{RUN}/data")
    run(navgpt_lite, "predict", RUN, f"{RUN}/data/scene.png", "--out", f"{RUN}/roads.geojson")
