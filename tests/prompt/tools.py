"""Short ways to write messages, and to read what a model is shown."""

ROLES = {"s": "system", "u": "user", "a": "assistant"}


def shown(model, *arguments, **options):
    """The prompt as text, with a dot for each image row."""
    tokens = model.prepare(*arguments, **options).tokens
    return b"".join(
        b"." if token < 0 else model.detokenize([token], as_bytes=True) for token in tokens
    ).decode()


def turns(roles):
    """`turns("sua")` gives a system, a user and an assistant message, which say "s0", "u1" and "a2"."""
    return [{"role": ROLES[role], "content": f"{role}{number}"} for number, role in enumerate(roles)]


def started(content, **fields):
    """A question, and the start of its answer."""
    return [{"role": "user", "content": "Wet?"}, {"role": "assistant", "content": content, **fields}]
