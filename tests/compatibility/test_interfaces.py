"""The release's commands, tensors and client are still there. See also tests/server/test_compatibility.py."""

import pytest

from compatibility import interfaces
from compatibility.models import save_model
from compatibility.stored import breaking_changes, read_reference
from minedraft.launch.repository import template_repository


def test_every_command_and_flag_keeps_its_default_choices_and_type():
    assert breaking_changes(read_reference("commands-1"), interfaces.commands()) == []


@pytest.mark.parametrize("case", interfaces.EXPORT_FLAGS)
def test_deployment_flags_give_the_same_settings(case, tmp_path):
    folders = save_model("llama", tmp_path / "target"), save_model("llama", tmp_path / "drafter", noise=0.03)
    settings = interfaces.exported_settings(interfaces.EXPORT_FLAGS[case], *folders, tmp_path / "models")
    assert breaking_changes(read_reference("settings-1")[case], settings) == []


def test_every_tensor_keeps_its_type_and_dims():
    assert breaking_changes(read_reference("tensors-1"), interfaces.tensors(template_repository())) == []


def test_the_client_keeps_its_exports_and_their_signatures():
    assert breaking_changes(read_reference("client-1"), interfaces.client_exports()) == []


@pytest.mark.parametrize(
    ("present", "changes"),
    [
        ({"--a": {"default": 1, "required": True}, "--b": {"required": False}}, []),
        ({"--a": {"default": 1, "required": False}}, []),
        ({}, ["/--a is gone"]),
        ({"--a": {"default": 2, "required": True}}, ["/--a/default was 1 and is 2"]),
        ({"--a": {"default": 1, "required": True}, "--b": {"required": True}}, ["/--b is new and required"]),
    ],
)
def test_the_comparison_allows_only_optional_additions(present, changes):
    assert breaking_changes({"--a": {"default": 1, "required": True}}, present) == changes
