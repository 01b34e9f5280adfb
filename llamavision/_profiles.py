"""Describes a model or an embedder from its files, so that the server can list it now and load it later."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

from llamavision import _core
from llamavision._generation.options import Options, makers_sampling
from llamavision._gguf.embedder import ARCHITECTURE as EMBEDDER_ARCHITECTURE
from llamavision._gguf.header import read_header
from llamavision._gguf.model_files import ModelFiles
from llamavision._loading.load import LoadSettings, ModelLoader, load
from llamavision._prompt.builder import PromptBuilder
from llamavision._search.embedder import Embedder, load_embedder
from llamavision.model import Model

Loaded: TypeAlias = Model | Embedder


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What can be known of a model or an embedder while it is not loaded."""

    files: ModelFiles
    device: str
    vision_device: str | None
    context_size: int
    vocab_size: int = 0
    embedding_width: int | None = None  # only an embedder has one
    chat_template: str = ""
    can_think: bool = False
    thinks_by_default: bool = False
    makers_sampling: Options = field(default_factory=Options)
    # The bytes that it is estimated to take on each device. A GPU that shares the host's memory is "cpu".
    memory: Mapping[str, int] = field(default_factory=dict)


def profile_of(loaded: Loaded) -> Profile:
    """It has no estimate of memory."""
    if isinstance(loaded, Embedder):
        return Profile(
            files=ModelFiles(loaded._siglip.file.header.path),
            device=loaded.device,
            vision_device=loaded.device,
            context_size=loaded._siglip.max_text_tokens,
            embedding_width=loaded.width,
        )
    return Profile(
        files=loaded.files,
        device=loaded.device,
        vision_device=loaded.vision_device,
        context_size=loaded.context_size,
        vocab_size=loaded.vocab_size,
        chat_template=loaded._pipeline.builder.template_source,
        can_think=loaded._pipeline.builder.can_think,
        thinks_by_default=loaded.thinks_by_default,
        makers_sampling=loaded._pipeline.makers_sampling,
    )


def fetch_profile(keywords: Mapping[str, Any]) -> tuple[Profile, Callable[[], Loaded]]:
    """Downloads and checks what these keywords of `load` name. The function then loads it, with no network.

    An embedder is given only the keywords that `load_embedder` has.
    """
    try:
        arguments = inspect.signature(load).bind(**keywords)
    except TypeError as error:
        raise ValueError(f"A model's settings are the keywords of llamavision.load: {error}.") from None
    arguments.apply_defaults()
    loader = ModelLoader(settings := LoadSettings(**arguments.arguments))
    if read_header(loader.files.model).architecture != EMBEDDER_ARCHITECTURE:
        return _profile_model(loader, settings.cache_bytes), loader.load
    own = {name: keywords[name] for name in inspect.signature(load_embedder).parameters if name in keywords}
    # This is quick, as an embedder loads its weights only when it is first used.
    own["source"] = settings.source or loader.files
    with load_embedder(**own) as embedder:
        profile = replace(profile_of(embedder), memory=_by_memory(embedder._siglip.estimate_memory()))
    own |= {"source": profile.files, "revision": None}
    return profile, partial(load_embedder, **own)


def free_memory(device: str) -> int | None:
    """Swap is left out, as unloading a model is better than running one from swap."""
    return _core.available_memory(device, swap=False)


def _profile_model(loader: ModelLoader, cache_bytes: int) -> Profile:
    plan = loader.plan()
    with plan.model.path.open("rb") as file:
        vocab = _core.Vocab(_core.load_vocab_only(file))
    builder = PromptBuilder(vocab, None, loader.chat_template(plan.model))
    memory = {device: use.total for device, use in plan.estimate_memory().items()}
    memory["cpu"] += cache_bytes if plan.projector else 0
    return Profile(
        files=loader.files,
        device=plan.placement.device,
        vision_device=plan.vision_device if plan.projector else None,
        context_size=plan.settings.size,
        vocab_size=vocab.size,
        chat_template=builder.template_source,
        can_think=builder.can_think,
        thinks_by_default=builder.thinks_by_default,
        makers_sampling=makers_sampling(plan.model.metadata),
        memory=_by_memory(memory),
    )


def _by_memory(by_device: Mapping[str, int]) -> dict[str, int]:
    totals = Counter[str]()
    for device, n_bytes in by_device.items():
        totals["cpu" if _core.shares_host_memory(device) else device] += n_bytes
    return dict(totals)
