"""Records what a release offers, by running it, into tests/stored.

    git worktree add ../release 7db1195
    python tests/compatibility/make_references.py ../release [PART ...]

Each function imports what it needs, since `minedraft` and `support` must come from the release's checkout.
"""

import argparse
import itertools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
STORED = TESTS / "stored"


def record_seeded(scratch):
    from compatibility import seeded
    from compatibility.models import save_model
    from support.engines import Harness, load_worker

    outputs = {}
    for family, dtype, kernels in itertools.product(seeded.FAMILIES, seeded.DTYPES, seeded.KERNELS):
        os.environ["MINEDRAFT_KERNELS"] = kernels
        verifier = load_worker(save_model(family, scratch / family), dtype=dtype)
        assert f"native {kernels} kernels" in verifier.describe().kernels
        outputs[f"{family} {dtype} {kernels}"] = seeded.generate(Harness(verifier))
    del os.environ["MINEDRAFT_KERNELS"]
    write_reference("seeded-1", json.loads(json.dumps(outputs), parse_float=lambda text: round(float(text), 6)))


def record_interfaces(scratch):
    from compatibility import interfaces
    from compatibility.models import save_model
    from minedraft.launch.repository import template_repository

    write_reference("commands-1", interfaces.commands())
    write_reference("tensors-1", interfaces.tensors(template_repository()))
    write_reference("client-1", interfaces.client_exports())
    folders = save_model("llama", scratch / "target"), save_model("llama", scratch / "drafter", noise=0.03)
    exports = interfaces.EXPORT_FLAGS.items()
    write_reference(
        "settings-1", {name: interfaces.exported_settings(flags, *folders, scratch / name) for name, flags in exports}
    )


def record_server(scratch):
    from compatibility import interfaces
    from compatibility.models import save_model
    from minedraft.gateway.app import Gateway, build_app
    from support.servers import gateway_for, serving

    model = save_model("head_target", scratch / "target")
    flags = "--served-model-name", "tiny", "--target-device", "cpu", "--draft-device", "cpu"
    with serving("--model", model, "--draft-model", model, *flags) as served, gateway_for(served.grpc) as url:
        paths = build_app(Gateway(served.grpc, None, None)).openapi()["paths"]
        assert {f"{method.upper()} {path}" for path in paths for method in paths[path]} == set(interfaces.ROUTES)
        routes = interfaces.routes(url)
        served.settled()
        metrics = interfaces.metrics(served.server.addresses)
    assert metrics
    write_reference("server-1", {"routes": routes, "metrics": metrics})


def record_heads(scratch):
    """Trains the heads, records their drafting, and exports a repository that serves one."""
    from transformers import AutoTokenizer

    from compatibility import heads
    from compatibility.models import HEAD_FOLDER, TARGET_FOLDER, save_model
    from minedraft.cli.main import main as minedraft

    target, trained, export = save_model("head_target", scratch / "target"), scratch / "heads", scratch / "export"
    (scratch / "prompts.txt").write_text("\n".join(heads.PROMPTS))
    training = ["train-head", str(scratch / "prompts.txt"), "--model", target, "-o", str(trained)]
    assert minedraft([*training, *heads.TRAINING_FLAGS.split()]) == 0
    head = str(trained / "eagle3")
    flags = "--target-device cpu --draft-device cpu --dtype float32 --mode parallel -k 3"
    assert minedraft(["export", str(export), "--model", target, "--draft-model", head, *flags.split()]) == 0

    template = AutoTokenizer.from_pretrained(target).apply_chat_template
    chats = ([{"role": "user", "content": text}] for text in heads.PROMPTS)
    prompts = [template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    answers = {method: heads.generate(target, trained / method, prompts) for method in heads.METHODS}
    write_reference("heads-1", {"prompts": dict(zip(heads.PROMPTS, prompts, strict=True)), "answers": answers})

    for path in (*trained.glob("*/config.json"), *export.glob("*/config.pbtxt")):
        path.write_text(path.read_text().replace(target, TARGET_FOLDER).replace(head, HEAD_FOLDER))
    shutil.copytree(trained, STORED / "heads-1", dirs_exist_ok=True)
    shutil.copytree(export, STORED / "export-2", dirs_exist_ok=True)


def write_reference(name, sections):
    """Writes a dict of dicts as JSON, with one line for each inner entry."""

    def lines(entries):
        return ",\n".join(f"  {json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in entries)

    body = ",\n".join(f"{json.dumps(key)}: {{\n{lines(section.items())}\n}}" for key, section in sections.items())
    (STORED / f"{name}.json").write_text(f"{{\n{body}\n}}\n")


PARTS = {"seeded": record_seeded, "interfaces": record_interfaces, "server": record_server, "heads": record_heads}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="a checkout of the release")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part '{min(unknown)}'")
    checkout = arguments.checkout.resolve()
    sources = [str(checkout / folder) for folder in ("python_backends", "client")]
    sys.path[:1] = [*sources, str(checkout / "tests"), str(TESTS)]
    os.environ["PYTHONPATH"] = os.pathsep.join(sources)  # for the release's commands and servers

    import minedraft

    if not Path(minedraft.__file__).is_relative_to(checkout):
        parser.error(f"{checkout} is not a checkout of minedraft")
    for part in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch))


if __name__ == "__main__":
    main()
