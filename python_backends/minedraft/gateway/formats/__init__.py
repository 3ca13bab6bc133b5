"""Parses reasoning and tool calls out of model output, in each model family's own format."""
