"""A GGUF file under construction. Shapes are in numpy's order: (outputs, inputs)."""

import gguf
import numpy as np

import llamavision as lv

# llama.cpp reads these with operations that take no quantised type.
_KEPT_WHOLE = ("position_embd", "pos_embed", "query", "ssm_conv1d", "shortconv.conv", "mm.input_projection")
# Converters leave these in F32: the router of experts, and DeepSeek-OCR's separator and offsets.
_KEPT_WHOLE += ("ffn_gate_inp", "view_seperator", "attn.pos_")


class Gguf:
    def __init__(self, seed):
        self.metadata = {}
        self.tensors = {}
        self._random = np.random.default_rng(seed)

    def set(self, prefix, values):
        self.metadata.update({f"{prefix}.{key}": value for key, value in values.items()})

    def noise(self, name, *shape, scale=1.0, mean=0.0):
        self.tensors[name] = self._random.standard_normal(shape, np.float32) * np.float32(scale) + mean

    def linear(self, name, outputs, *inputs, bias=False, gain=1.0):
        """Weights that keep the size of what passes through them, times `gain`."""
        self.noise(f"{name}.weight", outputs, *inputs, scale=gain / np.sqrt(np.prod(inputs)))
        if bias:
            self.noise(f"{name}.bias", outputs, scale=0.1)

    def norm(self, name, width, *, bias=False, gain=1.0):
        self.noise(f"{name}.weight", width, scale=0.1 * gain, mean=gain)
        if bias:
            self.noise(f"{name}.bias", width, scale=0.1)

    def write(self, path, dtype="F32"):
        metadata = dict(self.metadata)
        writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "F32" else f"MOSTLY_{dtype}"])
        for key, value in metadata.items():
            if isinstance(value, list):
                writer.add_array(key, value)
            elif isinstance(value, np.generic):  # a number that must be stored as this very type
                writer.add_key_value(key, value.item(), gguf.GGUFValueType[value.dtype.name.upper()])
            elif type(value) is int and value >= 0:
                writer.add_uint32(key, value)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
        for name, values in self.tensors.items():
            is_matrix = values.ndim == 2 + ("_exps" in name)
            plain = not is_matrix or values.shape[-1] % block or any(part in name for part in _KEPT_WHOLE)
            kind = gguf.GGMLQuantizationType["F32" if plain else dtype]
            if values.dtype == np.float16:
                writer.add_tensor(name, values)
            else:
                writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def write_pair(folder, model, projector, dtype="F32"):
    return lv.ModelFiles(
        model.write(folder / "model.gguf", dtype), projector.write(folder / "mmproj.gguf", dtype)
    )
