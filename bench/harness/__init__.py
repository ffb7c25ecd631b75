"""What the benchmarks share. Import it before the peers: it turns their telemetry off."""

import os
from pathlib import Path

os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    NNCF_CI="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)

REPOSITORY = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("WRING_PROGRAM", REPOSITORY / "build" / "wring"))
DEFAULT_WORK = REPOSITORY / "out" / "models"
