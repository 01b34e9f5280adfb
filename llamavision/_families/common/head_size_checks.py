"""Checks of a language model's head sizes, which several architectures share."""

from llamavision._store.gguf.header import GgufHeader


def check_rotary_size(model: GgufHeader) -> None:
    """For architectures whose rotary embedding covers a key, or a part of one."""
    if model.hyperparameter("attention.head_count", -1) != -1:
        key_size, _, rotary_size = head_sizes(model)
        model.require(0 < rotary_size <= key_size and rotary_size % 2 == 0, "its head sizes disagree")


def check_equal_head_sizes(model: GgufHeader) -> None:
    """For architectures whose keys, values and rotary embeddings have one size."""
    if model.hyperparameter("attention.head_count", -1) != -1:
        key_size, value_size, rotary_size = head_sizes(model)
        model.require(model.hyperparameter("attention.head_count_kv", 1) > 0, "it has no attention heads")
        model.require(model.hyperparameter("rope.freq_base", 1) >= 1, "its rope base is below 1")
        model.require(key_size == value_size == rotary_size > 0, "its head sizes disagree")


def head_sizes(model: GgufHeader) -> tuple[float, float, float]:
    """The sizes of a key, a value and the rotary embedding."""
    number = model.hyperparameter
    model.require(number("attention.head_count", 1) > 0, "it has no attention heads")
    default = number("embedding_length") // number("attention.head_count", 1)
    key_size = number("attention.key_length", default)
    return key_size, number("attention.value_length", default), number("rope.dimension_count", key_size)
