"""With this folder on PYTHONPATH, a Python process and all its children have the pretend GPU."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3]))

from tests.pretend_gpu.install import install

install()
