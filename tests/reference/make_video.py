"""Records the tokens that transformers gives SmolVLM2 for a video.

Needs transformers, torch, torchvision and num2words. Run: python tests/reference/make_video.py
"""

import json
from itertools import groupby
from pathlib import Path

import numpy as np
import transformers
from transformers.video_utils import VideoMetadata

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

# The number of frames, their rate, and a message's parts, in which None is the video.
CASES = [
    (4, 1, [None, "What happens?"]),
    (1, 10, ["Look: ", None, " And?"]),
    (23, 0.005, ["Describe it.\n", None]),
    (101, 2.5, [None, "\nWhat happens?"]),
]


def record(processor, n_frames, fps, parts):
    frames = np.zeros((n_frames, 8, 8, 3), np.uint8)
    content = [{"type": "text", "text": part} if part else {"type": "video"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    metadata = VideoMetadata(n_frames, fps=fps, duration=n_frames / fps, frames_indices=list(range(n_frames)))
    inputs = processor(
        text=text, videos=[[frames]], video_metadata=[[metadata]], do_sample_frames=False, do_resize=False
    )
    tokens = []
    for token, run in groupby(map(int, inputs["input_ids"][0])):
        # A run of image rows is written as minus its length.
        tokens += [-len(list(run))] if token == processor.image_token_id else list(run)  # noqa: B031
    return {"n_frames": n_frames, "fps": fps, "parts": parts, "tokens": tokens}


if __name__ == "__main__":
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    cases = [record(processor, *case) for case in CASES]
    recorded = {"model": MODEL, "transformers": transformers.__version__, "cases": cases}
    Path(__file__).with_name("smolvlm2_video.json").write_text(json.dumps(recorded) + "\n")
