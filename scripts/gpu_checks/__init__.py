"""The code of scripts/gpu_check. `parts.py` lists what it runs."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]  # of the checkout, or of the unpacked bundle
