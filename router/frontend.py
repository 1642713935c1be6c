"""`python -m router.frontend`: the entry point that launch files name."""

import os

from splitserve.config.deployment import Deployment
from splitserve.parsers import NEEDS_VERSION_2, parsers_of
from splitserve.runtime.child import Service, run_child


def _make_frontend(deployment: Deployment) -> Service:
    from router.http.limits import max_body_bytes

    # Above our own limit, with room for text that we send on as token ids.
    body_limit_mb = 1 + 8 * max_body_bytes(deployment.max_seq_len) // 2**20
    settings = {
        "TOKENIZERS_PARALLELISM": "false",
        # A stream's head waits this long for its first token, so that a refusal is a status.
        "DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS": "30000",
        "DYN_HTTP_BODY_LIMIT_MB": str(body_limit_mb),
        "DYN_TOKEN_IDS_AS_BYTES": "1",  # every engine's worker takes a prompt so
        "DYN_DISABLE_FRONTEND_ADMIN_API": "1",
    }
    if deployment.router != "dynamo" and parsers_of(deployment).tool_call == NEEDS_VERSION_2:
        settings["DYN_PARSER_VERSION"] = "2"
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    from router.http.service import Frontend  # Dynamo reads its settings on import

    return Frontend(deployment)


run_child(_make_frontend)
