"""How the stored draft heads were trained and are run. The release and the present code both run this file."""

from support.engines import Harness, load_with_head

# `eagle` is saved in EAGLE's format, and the others in speculators'.
METHODS = ("eagle", "eagle3", "mtp", "dflash", "dspark")
PROMPTS = ("Hi", "Why?", "Count")
# Training is short, so that some drafts are wrong and the accepted counts depend on the head's exact output.
TRAINING_FLAGS = (
    f"--method {','.join(METHODS)} --target-device cpu --dtype bfloat16 --temperature 0 --max-tokens 24 --epochs 25"
    " --learning-rate 0.01 --draft-vocab-size 64"
)


def generate(target, head, prompts):
    """For each prompt, the greedy answer and the number of drafts that were accepted."""
    harness = Harness(*load_with_head(target, str(head), device="cpu:0"), "sequential", 3)
    answers = harness.generate_all(prompts, max_tokens=24, ignore_eos=True)
    return [{"ids": answer.ids, "accepted": answer.request.accepted_tokens} for answer in answers]
