#!/usr/bin/env bash
# Installs navgpt_lite into .venv, trains on synthetic scenes, scores the model and maps a new scene.
set -euo pipefail
cd "$(dirname "$0")/.."
python3 -m venv .venv
.venv/bin/pip install --quiet -e ".[dev]"

run=runs/quickstart
[ -f $run/navgpt_lite.json ] || .venv/bin/navgpt-lite train recipes/quickstart.yaml
.venv/bin/navgpt-lite evaluate $run --data $run/data
.venv/bin/navgpt-lite predict $run $run/data/scene.png --out $run/roads.geojson
