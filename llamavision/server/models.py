"""The models that a server lists, and finding one by the name that a request gives."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import llamavision as lv
from llamavision._profiles import Loaded, Profile, fetch_profile, profile_of
from llamavision.server.errors import APIError, invalid

# A loaded model or embedder, a source for `load`, or a dict of `load`'s keywords and perhaps a `name`.
_OneModel: TypeAlias = lv.Model | lv.Embedder | lv.StrPath | lv.ModelFiles | Mapping[str, Any]
Models: TypeAlias = (
    lv.Model | lv.Embedder | lv.StrPath | lv.ModelFiles | Sequence[_OneModel] | Mapping[str, _OneModel]
)
Capability: TypeAlias = Literal["completion", "embedding"]

_WRONG_KIND = {
    "completion": "is an embedder, which writes no answers. These models do:",
    "embedding": "is not an embedder. These models are:",
}


@dataclass(eq=False)
class ServedModel:
    name: str
    profile: Profile
    # None for a model that stays loaded: the caller's own, or the server's only one.
    load: Callable[[], Loaded] | None
    loaded: Loaded | None
    users: set[object] = field(default_factory=set)  # the requests that are using it
    last_used: float = 0.0

    @property
    def capabilities(self) -> list[str]:
        """In Ollama's words."""
        profile = self.profile
        if profile.embedding_width:
            return ["embedding", "vision"]
        has = {"vision": profile.vision_device, "thinking": profile.can_think}
        return ["completion", "tools", *(name for name in has if has[name])]

    def check_open(self) -> None:
        """Raises a 503 if it was closed, or was loaded before a fork. The library's message says which."""
        try:
            if isinstance(self.loaded, lv.Model):
                self.loaded._pipeline.engine.check_usable()
            elif self.loaded:
                self.loaded._siglip.check_usable()
        except lv.ModelError as error:
            raise APIError(503, "model_closed", str(error)) from None


def list_models(given: Any, name: str | None) -> list[ServedModel]:
    """Fetches and checks each of `create_app`'s models. A server's only model is loaded too."""
    pairs: list[tuple[object, object]]
    if isinstance(given, Mapping) and "source" not in given:
        pairs = list(given.items())
    else:
        pairs = [(None, one) for one in (given if isinstance(given, list | tuple) else [given])]
    if not pairs:
        raise ValueError("create_app needs at least one model.")
    if name and len(pairs) > 1:
        raise ValueError("name is for a single model. To name several, pass a dict from name to model.")
    models: dict[str, ServedModel] = {}
    for own_name, model in pairs:
        served = _serve(name or own_name, model, is_alone=len(pairs) == 1)
        if models.setdefault(_as_key(served.name), served) is not served:
            raise ValueError(
                f"Two models have the name {served.name!r}. Name each, in a dict or with --name."
            )
    return list(models.values())


def find_model(models: Sequence[ServedModel], name: str, needed: Capability | None = None) -> ServedModel:
    """A server's only model has every name. A request may leave out the name if only one model would do."""
    able = [one for one in models if needed in (None, *one.capabilities)]
    if not able:
        kind = "an embedder, such as SigLIP" if needed == "embedding" else "a model that writes answers"
        raise invalid("model", f"This needs {kind}, and the server has none. Add one with -m.", flag="-m")
    if len(models) == 1 or (len(able) == 1 and not name):
        return able[0]
    served = find_named(models, name)
    if needed and served not in able:
        raise invalid("model", f"{served.name!r} {_WRONG_KIND[needed]} {_list_names(able)}.")
    return served


def find_named(models: Sequence[ServedModel], name: str) -> ServedModel:
    if served := next((one for one in models if _as_key(one.name) == _as_key(name)), None):
        return served
    problem = f"There is no model {name!r:.100}." if name else "The request names no model."
    message = f"{problem} This server has {_list_names(models)}."
    raise APIError(404, "model_not_found", message, "model", flag="-m")


def _serve(name: object, model: object, *, is_alone: bool) -> ServedModel:
    keywords = dict(model) if isinstance(model, Mapping) else {"source": model}
    own_name = keywords.pop("name", None)
    if not isinstance(name := name or own_name, str | None):
        raise ValueError(f"A model's name is a string, not {name!r:.60}.")
    if isinstance(model, lv.Model | lv.Embedder):
        profile = profile_of(model)
        return ServedModel(name or profile.files.model.stem, profile, None, model)
    if not isinstance(model, str | os.PathLike | lv.ModelFiles | Mapping):
        raise ValueError(f"create_app takes loaded models or their sources, not {type(model).__name__}.")
    profile, load = fetch_profile(keywords)
    name = name or _hub_name(keywords.get("source")) or profile.files.model.stem
    return ServedModel(name, profile, None, load()) if is_alone else ServedModel(name, profile, load, None)


def _hub_name(source: object) -> str | None:
    """A repo or an alias makes a good name. A path would tell clients about this machine."""
    if not isinstance(source, str):
        return None
    paths = source, source.rpartition(":")[0]  # a folder may be followed by a type, such as ":F16"
    return None if any(os.path.exists(os.path.expanduser(path)) for path in paths) else source  # noqa: PTH110, PTH111 (never raise)


def _as_key(name: str) -> str:
    """Ollama ignores case, and some of its clients add its default tag to a name."""
    return name.lower().removesuffix(":latest")


def _list_names(models: Sequence[ServedModel]) -> str:
    return ", ".join(repr(one.name) for one in models)
