"""The binding to llama.cpp: the only code that touches cffi."""

from llamavision._core.backends.cuda import jetpack, jetson_linux
from llamavision._core.backends.devices import (
    Device,
    choose_device,
    cpu_features,
    devices,
    llama_cpp_commit,
    shares_host_memory,
)
from llamavision._core.context import (
    BACKUP_SEQUENCE,
    MAX_SEQUENCES,
    Context,
    ContextSettings,
    Floats,
    Integers,
    InvalidBatchError,
    KVCacheType,
    Segment,
    parse_rope,
)
from llamavision._core.dot_products import dot_rows
from llamavision._core.grammar import Grammar
from llamavision._core.logs import OutOfMemoryError, forward_logs
from llamavision._core.mapped_file import MappedFile, changed_file_error
from llamavision._core.mtmd import Chunk, Geometry, MtmdEncoder, TileInput, TokenLimits
from llamavision._core.native import LIBRARY_DIR, return_freed_memory
from llamavision._core.placement import AbortedError, CpuRuntime, Placement, kernel_name, kernel_names
from llamavision._core.resources import FLOAT_BYTES, MAX_THREADS, MemoryUse, available_memory, default_threads
from llamavision._core.sampling import softmax_weights, top_tokens
from llamavision._core.tower import MllamaPicture, MllamaTower, SiglipTower
from llamavision._core.vocab import Vocab, encode_text
from llamavision._core.weights import (
    TENSOR_TYPES,
    Outline,
    Weights,
    can_skip_repacking,
    load_vocab_only,
    quant_names,
    quantize,
)
