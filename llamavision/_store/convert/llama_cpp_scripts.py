"""Converts other checkpoints by running llama.cpp's own scripts, which need torch.

Its main script takes most architectures whole. LLaVA, MobileVLM and MiniCPM-V must first be split in three: a
language model for that script, and a vision tower and a projector for its legacy ones. llama.cpp has scripts
for that too, but they write into the checkpoint's folder, and one runs the checkpoint's own code. So the
split is made here, in a scratch folder.
"""

import importlib.util
import json
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamavision import _core
from llamavision._cancellation import MAX_POLL_SECONDS
from llamavision._extras import extra_advice
from llamavision._store.convert.checkpoint import Checkpoint, read_json
from llamavision._store.hub.sources import Address
from llamavision._store.progress import report
from llamavision.errors import ModelError

logger = logging.getLogger("llamavision")

_LLAMA_CPP_SCRIPTS = _core.LIBRARY_DIR / "converter"
_LEGACY_SCRIPTS = _LLAMA_CPP_SCRIPTS / "legacy-models"
_OUR_SCRIPTS = Path(__file__).with_name("scripts")
_NEEDS_TRUST = 77  # an exit status of scripts/run_untrusted.py
_EXTRA = ("torch", "transformers")

# Each rule is a pattern for a tensor's name, its replacement, and the part that the tensor goes to. The first
# rule that matches is used. See scripts/split_weights.py.
_Rules = Sequence[tuple[str, str, str]]
_TOWER_RULES: _Rules = [(r"^vision_model\.", "vision_model.", "tower")]
_TEXT_RULES: _Rules = [(r"^model\.language_model\.", "model.", "text"), (r"^(language_model\.)?", "", "text")]
_LLAVA_RULES: _Rules = [
    (r"^(model\.)?(vision_tower\.)+(vision_model\.)?", "vision_model.", "tower"),
    (r"^(model\.)?multi_modal_projector\.", "multi_modal_projector.", "llava.projector"),
    (r"^model\.mm_projector\.", "model.mm_projector.", "llava.projector"),
    (r"^(model\.)?image_newline", "image_newline", "llava.projector"),
    *_TEXT_RULES,
]
_MINICPM_RULES: _Rules = [
    (r"^vpm\.", "", "minicpmv.clip"),
    (r"^resampler\.", "resampler.", "minicpmv.projector"),
    (r"^llm\.", "", "text"),
]
# The main script knows one spelling of these models' vision tensors, and transformers saves them in another.
_SIGLIP_RULES: _Rules = [
    (r"^(model\.)?vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", "vision"),
    (r"^(model\.)?multi_modal_projector\.", "multi_modal_projector.", "vision"),
]
_PIXTRAL_RULES: _Rules = [
    (r"^(model\.)?vision_(tower|encoder)\.", "vision_tower.", "vision"),
    (r"^(model\.)?(multi_modal_projector|vision_projection)\.", "multi_modal_projector.", "vision"),
]
# These are found by the checkpoint's model_type, or else by its tower's.
_VISION_RULES: dict[str, _Rules] = {
    # The projector copies one token's embedding. The script overlooks the table under its usual name.
    "pixtral": [*_PIXTRAL_RULES, (r".*embed_tokens\.", "embed_tokens.", "vision")],
    "gemma3": _SIGLIP_RULES,
    "lfm2_vl": _SIGLIP_RULES,
    "internvl": [(r"^(model\.)?(?=vision_tower|multi_modal_projector)", "model.", "vision")],
}
# transformers does not save Qwen3.5's layer for multi-token prediction, which nothing here would run.
_MODEL_OPTIONS = {name: ["--no-mtp"] for name in ("qwen3_5", "qwen3_5_moe", "minicpmv4_6", "minicpmv4_7")}

_ARCHITECTURES = {name.lower(): f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3")}
# Maps a LLaVA checkpoint's model_type to that of its language model, for when it has no text_config.
_LLAVAS = {
    "llava": "llama", "llava_llama": "llama", "llava_mistral": "mistral", "llava_next": "llama",
    "mobilevlm": "llama",
}  # fmt: skip
_LLAVA_PROJECTORS = {"mlp2x_gelu": "mlp", "ldpnet": "ldp", "ldpnetv2": "ldpv2"}
# MiniCPM-V's version, llama.cpp's number for it, and its language model.
_MINICPMS = {"2.5": (2, "llama"), "2.6": (3, "qwen2")}
# The main script knows only this spelling of the name.
_LIGHTONOCR = "LightOnOCRForConditionalGeneration"
# The legacy script needs these keys, and transformers omits those that have their default values.
_CLIP_DEFAULTS = {
    "hidden_size": 768, "intermediate_size": 3072, "projection_dim": 512, "num_hidden_layers": 12,
    "num_attention_heads": 12, "image_size": 224, "patch_size": 32, "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
}  # fmt: skip


@dataclass(frozen=True)
class Staged:
    """A checkpoint in the form that the scripts take."""

    checkpoint: Checkpoint
    text_folder: Path
    legacy_command: Sequence[str | Path] = ()
    vision_folder: Path | None = None  # if it is not `text_folder`

    @property
    def has_projector(self) -> bool:
        return bool(self.legacy_command) or self.checkpoint.has_vision

    def nearest_quant(self, mmproj_quant: str) -> str:
        # The legacy scripts cannot write BF16.
        return "F16" if self.legacy_command and mmproj_quant == "BF16" else mmproj_quant

    def write_model(self, quant: str, target: Path) -> None:
        options = _MODEL_OPTIONS.get(str(self.checkpoint.config.get("model_type")), [])
        self._run_main_script("Converting the model", self.text_folder, quant, target, *options)

    def write_projector(self, quant: str, target: Path) -> None:
        step = "Converting the projector"
        if self.legacy_command:
            output = target.parent / "legacy"
            options = ["--output-dir", str(output)] + ["--use-f32"] * (quant == "F32")
            command = [_OUR_SCRIPTS / "run_legacy.py", *self.legacy_command, *options]
            _run(self.checkpoint, step, command, target)
            next(output.glob("*.gguf")).rename(target)
        else:
            self._run_main_script(step, self.vision_folder or self.text_folder, quant, target, "--mmproj")

    def _run_main_script(self, step: str, folder: Path, quant: str, target: Path, *options: str) -> None:
        options += ("--outtype", quant.lower(), f"--model-name={self.checkpoint.name}")
        script = _LLAMA_CPP_SCRIPTS / "convert_hf_to_gguf.py"
        guard = [] if self.checkpoint.is_trusted else [_OUR_SCRIPTS / "run_untrusted.py"]
        _run(self.checkpoint, step, [*guard, script, folder, "--outfile", target, *options], target)


def stage(checkpoint: Checkpoint, scratch: Path) -> Staged:
    checkpoint.recoded_texts()  # A broken file is named before torch is asked for.
    checkpoint.check_pickles()
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise ModelError(f"Converting {checkpoint.source.label} needs torch. {extra_advice('convert')}")
    config = checkpoint.config
    try:
        tower_type = config.get("vision_config", {}).get("model_type", "clip_vision_model")
        if config.get("model_type") in _LLAVAS and tower_type == "clip_vision_model":
            return _stage_llava(checkpoint, scratch)
        if config.get("model_type") == "minicpmv":
            return _stage_minicpm(checkpoint, scratch)
        if config.get("architectures") in ([_LIGHTONOCR], ["LightOnOcrForConditionalGeneration"]):
            return _stage_lightonocr(checkpoint, scratch)
        if rules := _VISION_RULES.get(config.get("model_type", "")) or _VISION_RULES.get(tower_type):
            _split(checkpoint, rules, scratch)
            _copy_settings(checkpoint, config, scratch / "vision")
            return Staged(
                checkpoint, checkpoint.fetch_as_utf8(scratch / "text"), vision_folder=scratch / "vision"
            )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"The config.json of {checkpoint.source.label} is malformed: {error!r}.") from error
    return Staged(checkpoint, checkpoint.fetch_as_utf8(scratch / "text"))


def _stage_llava(checkpoint: Checkpoint, scratch: Path) -> Staged:
    """Stages a LLaVA or MobileVLM checkpoint, in either its authors' layout or that of transformers."""
    config = checkpoint.config
    text = config.get("text_config", {**config, "model_type": _LLAVAS[config["model_type"]]})
    text_type = _supported("language model", text.get("model_type", "llama"), _ARCHITECTURES)
    projector = _supported("projector", config.get("mm_projector_type", "mlp2x_gelu"), _LLAVA_PROJECTORS)
    _split(checkpoint, _LLAVA_RULES, scratch)
    _describe_text(checkpoint, text, text_type, scratch / "text")

    tower = checkpoint if "vision_config" in config else _named_tower(checkpoint, scratch)
    vision = _CLIP_DEFAULTS | tower.config.get("vision_config", tower.config)
    layer = config.get("mm_vision_select_layer", -2)
    vision["mm_vision_select_layer"] = config.get("vision_feature_layer", layer)
    if config["model_type"] == "llava_next" or config.get("image_aspect_ratio") == "anyres":
        vision["image_grid_pinpoints"] = config["image_grid_pinpoints"]
        vision["mm_patch_merge_type"] = config.get("mm_patch_merge_type", "spatial_unpad")
    # This setting can name code on the hub, which transformers would fetch and run.
    vision = {key: value for key, value in vision.items() if "_implementation" not in key}
    _write_json(scratch / "tower" / "config.json", vision | {"model_type": "clip_vision_model"})

    command: list[str | Path] = [_LEGACY_SCRIPTS / "convert_image_encoder_to_gguf.py"]
    command += ["--model-dir", scratch / "tower", "--clip-model-is-vision", *_normalization(tower)]
    command += ["--llava-projector", scratch / "llava.projector"]
    command += ["--projector-type", _LLAVA_PROJECTORS[projector]]
    return Staged(checkpoint, scratch / "text", command)


def _named_tower(checkpoint: Checkpoint, scratch: Path) -> Checkpoint:
    """The authors' checkpoints name their CLIP model, and hold its weights only if they trained it."""
    name = checkpoint.config["mm_vision_tower"]
    beside = checkpoint.fetch() / name

    def use(tower: Checkpoint) -> Checkpoint:
        tower.source.fetch(tower.small_names)
        if not (scratch / "tower").exists():
            tower.check_pickles()
            _split(tower, _TOWER_RULES, scratch)
        return tower

    try:
        address = Address.parse(beside if beside.is_dir() else name)
        return address.with_source(lambda source: use(Checkpoint(source, checkpoint.is_trusted)))
    except ModelError as error:
        raise ModelError(
            f"Could not get the CLIP model that mm_vision_tower names in config.json. {error}"
        ) from error


def _stage_minicpm(checkpoint: Checkpoint, scratch: Path) -> Staged:
    config = checkpoint.config
    # The first releases state no version, and 2.0 is the one with 64 queries.
    version = str(config.get("version", "2.0" if config.get("query_num") == 64 else "2.5"))
    number, text_type = _MINICPMS[_supported("MiniCPM-V version", version, _MINICPMS)]
    _split(checkpoint, _MINICPM_RULES, scratch)
    _describe_text(checkpoint, config, text_type, scratch / "text")
    _write_json(scratch / "config.json", config)

    command: list[str | Path] = [_LEGACY_SCRIPTS / "minicpmv-convert-image-encoder-to-gguf.py"]
    command += ["--model-dir", scratch, "--minicpmv_version", str(number), *_normalization(checkpoint)]
    command += ["--minicpmv-projector", scratch / "minicpmv.projector"]
    return Staged(checkpoint, scratch / "text", command)


def _stage_lightonocr(checkpoint: Checkpoint, scratch: Path) -> Staged:
    _split(checkpoint, [*_PIXTRAL_RULES, *_TEXT_RULES], scratch)
    _describe_text(checkpoint, checkpoint.config["text_config"], "qwen3", scratch / "text")
    _copy_settings(checkpoint, checkpoint.config | {"architectures": [_LIGHTONOCR]}, scratch / "vision")
    return Staged(checkpoint, scratch / "text", vision_folder=scratch / "vision")


def _supported(what: str, name: str, table: dict[str, Any]) -> str:
    if name not in table:
        raise ModelError(f"Cannot convert the {what} {name!r}, only {', '.join(table)}.")
    return name


def _split(checkpoint: Checkpoint, rules: _Rules, scratch: Path) -> None:
    folder = checkpoint.fetch()
    weights = [folder / name for name in checkpoint.weight_names]
    step = f"Splitting the weights of {checkpoint.name}"
    _run(checkpoint, step, [_OUR_SCRIPTS / "split_weights.py", json.dumps(rules), scratch, *weights])


def _describe_text(checkpoint: Checkpoint, config: dict[str, Any], model_type: str, folder: Path) -> None:
    """Makes the language model's weights into a plain checkpoint, which names no code of its own."""
    plain = {key: value for key, value in config.items() if key not in ("auto_map", "vision_config")}
    plain |= {"model_type": model_type, "architectures": [_ARCHITECTURES[model_type]]}
    _copy_settings(checkpoint, plain, folder)
    path = folder / "tokenizer_config.json"
    if path.exists() and (tokenizer := read_json(path)).pop("auto_map", None):
        _write_json(path, tokenizer | {"tokenizer_class": "PreTrainedTokenizerFast"})


def _copy_settings(checkpoint: Checkpoint, config: dict[str, Any], folder: Path) -> None:
    _write_json(folder / "config.json", config)
    source, texts = checkpoint.fetch(), checkpoint.recoded_texts()
    for name in set(checkpoint.small_names) - {"config.json"}:
        if name in texts:
            (folder / name).write_text(texts[name], "utf-8")
        elif not name.endswith(".index.json"):
            shutil.copyfile(source / name, folder / name)


def _normalization(checkpoint: Checkpoint) -> list[str]:
    """Without `image_mean` and `image_std`, the script's own defaults apply."""
    settings = checkpoint.read("preprocessor_config.json") or {}
    if "image_mean" not in settings or "image_std" not in settings:
        return []
    mean, deviation = ([str(float(value)) for value in settings[key]] for key in ("image_mean", "image_std"))
    return ["--image-mean", *mean, "--image-std", *deviation]


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def _run(
    checkpoint: Checkpoint, step: str, command: Sequence[str | Path], target: Path | None = None
) -> None:
    """Runs a script in a process of its own, since torch and llama.cpp may each bring an OpenMP runtime.

    The only sign of the script's progress is the size of `target`.
    """
    paths = [str(_LLAMA_CPP_SCRIPTS / "gguf-py"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUTF8": "1"}
    with subprocess.Popen(
        [sys.executable, *command],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            while True:
                size = target.stat().st_size if target and target.exists() else 0
                report("convert", target.name if target else checkpoint.name, size, None)
                with suppress(subprocess.TimeoutExpired):
                    output, errors = process.communicate(timeout=MAX_POLL_SECONDS)
                    break
        finally:
            process.kill()
    logger.debug("%s:\n%s%s", step, output, errors)
    if process.returncode:
        last_line = errors.strip().rpartition("\n")[2]
        if process.returncode == _NEEDS_TRUST:
            raise checkpoint.refusal(last_line)
        reason = last_line if process.returncode > 0 else "it was killed, perhaps for lack of memory"
        raise ModelError(f"{step} failed for {checkpoint.source.label}: {reason}")
