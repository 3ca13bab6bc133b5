"""Follows requirements through the installed packages. It runs on a bare host too, so it imports only `packaging`."""

from collections.abc import Container, Iterable, Mapping
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# These must suit the host's GPU and one another, so they come from the host and are never bundled.
HOST_PACKAGES = ("torch", "transformers", "triton", "tokenizers", "safetensors", "huggingface-hub")


def closure(
    requirements: Iterable[str],
    markers: Mapping[str, str] | None = None,
    leaves: Container[str] = (),
    excluded: Container[str] = (),
) -> dict[str, metadata.Distribution | None]:
    """Every package that `requirements` lead to, by name, with None for one that is not installed.

    The requirements of `leaves` are not followed. `markers` overrides values such as `python_version`.
    """
    found: dict[str, metadata.Distribution | None] = {}
    pending, seen = [(text, "") for text in requirements], set()
    while pending:
        text, wanted_extra = pending.pop()
        requirement = Requirement(text)
        name = canonicalize_name(requirement.name)
        applies = not requirement.marker or requirement.marker.evaluate({**(markers or {}), "extra": wanted_extra})
        if name in excluded or not applies:
            continue
        distribution = found[name] = next(iter(metadata.distributions(name=name)), None)
        for extra in ("", *requirement.extras):
            if distribution and name not in leaves and (name, extra) not in seen:
                seen.add((name, extra))
                pending += [(each, extra) for each in distribution.requires or ()]
    return found
