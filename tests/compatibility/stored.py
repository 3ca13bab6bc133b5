"""Reads the references in tests/stored, and compares the present code with them."""

import json
import shutil
from pathlib import Path

STORED = Path(__file__).parents[1] / "stored"


def read_reference(name):
    return json.loads((STORED / f"{name}.json").read_text())


def copy_stored(name, destination, paths):
    """Copies a stored folder, and replaces each key of `paths` with its value in the config files."""
    shutil.copytree(STORED / name, destination)
    for config in destination.rglob("config.*"):
        text = config.read_text()
        for stored, real in paths.items():
            text = text.replace(stored, str(real))
        config.write_text(text)
    return destination


def breaking_changes(released, present, path=""):
    """Lists how `present` breaks `released`. A dict may gain entries, unless one is marked as required."""
    if not (isinstance(released, dict) and isinstance(present, dict)):
        return [] if released == present else [f"{path} was {released!r} and is {present!r}"]
    changes = [f"{path}/{key} is gone" for key in released if key not in present]
    for key, value in present.items():
        if key not in released:
            if isinstance(value, dict) and value.get("required") is True:
                changes.append(f"{path}/{key} is new and required")
        elif not (key == "required" and value is False):
            changes += breaking_changes(released[key], value, f"{path}/{key}")
    return changes
