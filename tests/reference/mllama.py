"""The prompts on which Llama 3.2 Vision is compared with its reference, and the stored results.

To record them again, and to print how near llamavision is over every image token and logit:

    pip install '.[convert]'
    python -m tests.reference.mllama
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import llamavision as lv
from tests.pictures import noise
from tests.reference.families.expected import Result
from tests.tiny.mllama import GRIDS, checkpoint_weights, write_checkpoint

_STORED = Path(__file__).with_name("mllama.npz")
_SAMPLED_LOGITS = 6

CHECKPOINTS = {"small tiles": {}, "real tiles": {"side": 560}, "tuned": {"is_tuned": True}}
# Parts of one user message. A pair is a picture's width and height, in tiles.
PROMPTS = {f"{rows}x{columns}": [(columns - 0.2, rows - 0.3), "What is it?"] for rows, columns in GRIDS}
PROMPTS |= {
    "shrunk": [(3.3, 2.5), "What is it?"],
    "small": [(0.3, 0.4), "What is it?"],
    "adjacent": [(0.9, 0.8), (0.8, 1.7), "Which is larger?"],
    "apart": [(0.9, 0.8), "And", (0.8, 1.7), "Which is larger?"],
    "text first": ["Look at the picture that follows.", (1.9, 0.8), "What is it?"],
    "text alone": ["What is the answer?"],
}


def parts(checkpoint, prompt):
    side = CHECKPOINTS[checkpoint].get("side", 56)
    return [
        part if isinstance(part, str) else noise(index, *(int(side * length) for length in part))
        for index, part in enumerate(PROMPTS[prompt])
    ]


def converted(folder, weights):
    return lv.convert(write_checkpoint(folder / "tiny", weights), folder, quant="F32", progress=False)


def result_of(model, parts):
    """The logits are those of every word, and not only the last."""
    prompt = model.prepare(parts if len(parts) > 1 else parts[0])
    images = [model.encode_image(part).embeddings for part in parts if not isinstance(part, str)]
    with model.sequence() as sequence:
        logits = model.decode_batch({sequence: prompt}, all_logits=True)[0][prompt.tokens >= 0, :-1]
    assert prompt.image_tokens == sum(map(len, images))
    return Result(prompt.tokens[prompt.tokens >= 0], np.concatenate(images or [np.ones((1, 1))]), logits)


def sample(result):
    """Each word keeps a few of its logits."""
    return Result(result.tokens, result.sample().embeddings, result.logits[:, :_SAMPLED_LOGITS])


def expected(checkpoint, prompt):
    with np.load(_STORED) as arrays:
        return Result(*(arrays[f"{checkpoint}, {prompt}, {part}"] for part in Result.__annotations__))


def _reference(folder, *, takes_inputs=True, skips_early_text=True):
    """transformers, changed in the two places where it departs from Meta's code."""
    import torch
    import transformers

    model = transformers.MllamaForConditionalGeneration.from_pretrained(folder, attn_implementation="eager")
    images = transformers.MllamaImageProcessorPil.from_pretrained(folder)
    processor = transformers.MllamaProcessor(images, transformers.TokenizersBackend.from_pretrained(folder))
    # transformers takes a layer's output, and Meta takes its input.
    tower = model.model.vision_model
    tower.intermediate_layers_indices = [index - takes_inputs for index in tower.intermediate_layers_indices]
    seen = {}
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, rows: seen.update(rows=rows[0]))

    def drop_attention(sees_picture, _, __, result):
        return result[0] * sees_picture, *result[1:]

    @torch.no_grad()
    def run(parts):
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts
        ]
        text = processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
        pictures = [Image.fromarray(part) for part in parts if not isinstance(part, str)]
        batch = processor(images=[pictures] if pictures else None, text=text, return_tensors="pt")
        if not pictures:
            return Result(batch["input_ids"][0].numpy(), np.ones((1, 1)), model(**batch).logits[0].numpy())
        # transformers lets the text before the first picture attend to every picture, and Meta to none.
        hook = partial(drop_attention, batch["cross_attention_mask"].flatten(2).any(2, keepdim=True))
        layers = [one for one in model.model.language_model.layers if hasattr(one, "cross_attn")]
        hooks = [layer.cross_attn.register_forward_hook(hook) for layer in layers if skips_early_text]
        logits = model(**batch).logits[0]
        for one in hooks:
            one.remove()
        rows = seen["rows"][batch["aspect_ratio_mask"][0].bool()].flatten(0, 1)
        return Result(batch["input_ids"][0].numpy(), rows.numpy(), logits.numpy())

    return run


def _report(label, ours, theirs):
    assert ours.tokens.tolist() == theirs.tokens.tolist()
    print(f"{label:48} cosine {ours.worst_cosine(theirs):.6f}, logits within {ours.logit_error(theirs):.5f}")


def _record(checkpoint, folder):
    files = converted(folder, checkpoint_weights(**CHECKPOINTS[checkpoint]))
    reference = _reference(folder / "tiny")
    with lv.load(files) as model:
        for prompt in PROMPTS:
            ours, theirs = (run(parts(checkpoint, prompt)) for run in (partial(result_of, model), reference))
            _report(f"{checkpoint}, {prompt}", ours, theirs)
            for part, values in vars(sample(theirs)).items():
                yield (
                    f"{checkpoint}, {prompt}, {part}",
                    values.astype(np.float16) if part == "embeddings" else values,
                )
        text_first = parts(checkpoint, "text first")
        for change in ("takes_inputs", "skips_early_text"):
            unchanged = _reference(folder / "tiny", **{change: False})(text_first)
            _report(f"{checkpoint}, without {change}", result_of(model, text_first), unchanged)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        np.savez_compressed(
            _STORED, **dict(one for name in CHECKPOINTS for one in _record(name, Path(root, name)))
        )
