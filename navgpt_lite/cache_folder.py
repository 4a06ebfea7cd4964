"""Where downloaded imagery and computed features are kept. All of it can be deleted."""

import os
from pathlib import Path

CACHE_VARIABLE = "NAVGPT_LITE_CACHE"


def cache_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get(CACHE_VARIABLE) or user_cache / "navgpt_lite").expanduser()
