"""In `Annotated[int, "text"]`, the text describes the field or the parameter."""

from collections.abc import Iterable
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from typing_extensions import NotRequired, Required


def description_of(hint: Any, metadata: Iterable[object] = ()) -> str | None:
    """The hint's description. `metadata` is what pydantic has already taken out of its `Annotated`."""
    inner: Iterable[Any] = (
        get_args(hint) if get_origin(hint) in (Union, UnionType, Required, NotRequired) else ()
    )
    if get_origin(hint) is Annotated:
        inner, metadata = get_args(hint)[:1], get_args(hint)[1:]
    return next((one for one in (*metadata, *map(description_of, inner)) if isinstance(one, str)), None)


def field_descriptions(kind: Any) -> dict[str, str | None]:
    with suppress(NameError):  # pydantic can resolve names that are local to a function
        hints = get_type_hints(get_origin(kind) or kind, include_extras=True)
        return {name: description_of(hint) for name, hint in hints.items()}
    return {}
