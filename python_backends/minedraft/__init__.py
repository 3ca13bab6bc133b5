"""MineDraft for Triton. This package is internal; docs/compatibility.md lists what is public."""
