"""A tiny SmolVLM checkpoint, and GGUFs cut into shards."""

import json

import gguf
import numpy as np

from tests.tiny import build_family
from tests.tiny.files import Gguf

WIDTH, HIDDEN, VOCAB = 64, 96, 272


def write_shards(folder, stem="text-F32", count=3, *, dtype="F32", first_has_tensors=True):
    model, _ = build_family("text")
    tensors, n_filled = list(model.tensors.items()), count if first_has_tensors else count - 1
    shares = [[]] * (count - n_filled) + [tensors[start::n_filled] for start in range(n_filled)]
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for number in range(count):
        path = folder / f"{stem}-{number + 1:05}-of-{count:05}.gguf"
        shard = Gguf(0)
        shard.metadata = dict(model.metadata) if number == 0 else {"general.architecture": "llama"}
        shard.tensors = dict(shares[number])
        typed = {
            "split.no": (number, "UINT16"),
            "split.count": (count, "UINT16"),
            "split.tensors.count": (len(model.tensors), "INT32"),
        }
        paths.append(write_typed(shard, path, typed, dtype))
    return paths


def write_typed(source, path, typed, dtype="F32"):
    """Writes a `Gguf`, with the keys of `typed` stored as the types that it names."""
    source.write(path, dtype)
    reader = gguf.GGUFReader(path)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values = {key: (field.contents(), *field.types) for key, field in fields.items()}
    values |= {key: (value, gguf.GGUFValueType[kind]) for key, (value, kind) in typed.items()}
    tensors = [(tensor.name, np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors]
    del reader, fields
    writer = gguf.GGUFWriter(path, values.pop("general.architecture")[0])
    for key, arguments in values.items():
        writer.add_key_value(key, *arguments)
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_safetensors(path, tensors):
    header, data = {}, b""
    for name, values in tensors.items():
        offsets = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": f"F{values.itemsize * 8}", "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def smolvlm_tensors(seed=0):
    text, vision = "model.text_model", "model.vision_model"
    block = f"{vision}.encoder.layers.0"
    shapes = {
        "lm_head": (VOCAB, WIDTH),
        f"{text}.embed_tokens": (VOCAB, WIDTH),
        f"{text}.layers.0.mlp.gate_proj": (HIDDEN, WIDTH),
        f"{text}.layers.0.mlp.up_proj": (HIDDEN, WIDTH),
        f"{text}.layers.0.mlp.down_proj": (WIDTH, HIDDEN),
        f"{vision}.embeddings.patch_embedding": (WIDTH, 3, 8, 8),
        f"{vision}.embeddings.position_embedding": (16, WIDTH),
        f"{block}.mlp.fc1": (HIDDEN, WIDTH),
        f"{block}.mlp.fc2": (WIDTH, HIDDEN),
        "model.connector.modality_projection.proj": (WIDTH, 4 * WIDTH),
        **{f"{text}.layers.0.self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qkvo"},
        **{f"{block}.self_attn.{part}_proj": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")},
        **{f"{text}.layers.0.{part}_layernorm": (WIDTH,) for part in ("input", "post_attention")},
        **{f"{block}.layer_norm{number}": (WIDTH,) for number in (1, 2)},
        f"{text}.norm": (WIDTH,),
        f"{vision}.post_layernorm": (WIDTH,),
    }
    random = np.random.default_rng(seed)
    return {f"{name}.weight": random.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}


def write_smolvlm_checkpoint(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    tokens = [*gguf.vocab.bytes_to_unicode().values(), "ĊĊ"]
    special = ["<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", "<image>"]
    documents = {
        "config.json": {
            "model_type": "idefics3",
            "scale_factor": 2,
            "text_config": {"num_attention_heads": 2},
            "vision_config": {"num_attention_heads": 2},
        },
        "preprocessor_config.json": {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
        "tokenizer_config.json": {"bos_token": special[0], "eos_token": special[1]},
        "tokenizer.json": {
            "pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]},
            "model": {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": ["Ċ Ċ"]},
            "added_tokens": [
                {"id": index, "content": token, "special": True}
                for index, token in enumerate(special, len(tokens))
            ],
        },
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    write_safetensors(folder / "model.safetensors", smolvlm_tensors(seed))
    return folder


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}
