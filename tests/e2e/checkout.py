"""Where the checkout and its built programs are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SANITIZER = os.environ.get("WRING_SANITIZER", "")
BUILD = ROOT / "build" / SANITIZER
PROGRAM = BUILD / "wring"
TOOLCHAIN = Path(os.environ.get("WRING_ENV", ROOT / ".env"))
