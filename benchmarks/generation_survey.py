"""Generates with stock Hugging Face architectures on dp × tp × pp, and compares the logits with one device's.

python -m benchmarks.generation_survey [MODEL_TYPE ...]
"""

import copy
import sys
from typing import Any

import torch
import transformers

import autopar
from benchmarks.architectures import ARCHITECTURES, build
from benchmarks.harness import row

MESH = {"pp": 2, "dp": 2, "tp": 2}
GENERATING = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq")
OPTIONS = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def prompts(model: Any, example: dict[str, Any], samples: int, length: int) -> dict[str, Any]:
    """Text has its padding on the left. Audio is the example's."""
    if model.main_input_name != "input_ids":
        return {model.main_input_name: example[model.main_input_name][:samples]}
    mask = (torch.arange(length) >= torch.arange(samples)[:, None] % 3).long()
    ids = torch.randint(4, model.get_input_embeddings().num_embeddings, mask.shape)
    return {"input_ids": ids, "attention_mask": mask}


def survey(model_type: str) -> tuple[str, int, int]:
    """The result, and the programs that there are after one call and after a second, with other sizes and beams."""
    torch.manual_seed(0)
    example = build(model_type)
    reference = example.model.eval()
    reference.generation_config.use_cache = True
    model, compiles, error = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(**MESH)), [], 0.0
    for samples, length, beams in ((4, 7, 1), (3, 10, 2)):
        batch = prompts(reference, example.kwargs, samples, length)
        ours, theirs = (each.generate(**batch, **OPTIONS, num_beams=beams) for each in (model, reference))
        if not torch.equal(ours["sequences"], theirs["sequences"]):
            return "other tokens", 0, 0
        found, expected = torch.stack(ours["logits"]), torch.stack(theirs["logits"])
        error = max(error, ((found - expected).abs().max() / expected.abs().max()).item())
        compiles.append(model.compiles)
    return "matches" if error < 1e-4 else f"off by {error:.2g}", compiles[0], compiles[1]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    row(["model", "result", "programs", "after other sizes"], header=True)
    for name in sys.argv[1:] or [name for name, kind in ARCHITECTURES.items() if kind in GENERATING]:
        try:
            row([name, *survey(name)])
        except autopar.Error as refusal:
            row([name, f"refused: {str(refusal)[:150]}", "", ""])
