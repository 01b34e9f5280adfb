import json


def records(output):
    """The lines by picture, of which each must have only one."""
    lines = [json.loads(line) for line in output.read_bytes().splitlines()]
    by_name = {line["image"]: line for line in lines}
    assert len(by_name) == len(lines)
    return by_name


def texts(output):
    """None for a picture that failed."""
    return {name: None if "error" in line else line["text"] for name, line in records(output).items()}


def write_records(output, lines):
    output.write_text("".join(json.dumps(line) + "\n" for line in lines), newline="\n")


def without_fingerprint(line):
    """As llamavision 0.1.0 wrote it."""
    return {key: value for key, value in line.items() if key != "file"} | {"version": 1}
