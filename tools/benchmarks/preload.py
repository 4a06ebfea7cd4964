"""Libraries that would otherwise be imported again by every run, some of them while it is timed."""

import bitsandbytes  # noqa: F401
import datasets  # noqa: F401
import peft  # noqa: F401
import transformers.models.dinov2.modeling_dinov2
import transformers.models.llama.modeling_llama  # noqa: F401

from benchmarks import build, decode, train  # noqa: F401
