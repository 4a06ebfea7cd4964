import time
from pathlib import Path

import pytest

from navgpt_lite.errors import UserError
from navgpt_lite.model.hub import open_repo


@pytest.mark.parametrize("request_part", ["/api/", "/resolve/", "model.safetensors"])
@pytest.mark.parametrize(("status", "advice"), [(403, "permissions"), (429, "Wait a few minutes")])
def test_a_refusal_is_not_blamed_on_the_connection(
    hub, tiny, monkeypatch, request_part, status, advice
):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client's own retries
    hub.add("maker/vit", Path(tiny.dinov2), refusal=(request_part, status))
    with pytest.raises(UserError, match=rf"refused maker/vit \(HTTP {status}\).*{advice}"):
        open_repo("maker/vit").weights()
