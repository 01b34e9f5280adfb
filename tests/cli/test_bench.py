import json

from llamavision._cli import main


def bench(files, *flags):
    return main(["bench", "-m", str(files.model), "--threads", "1", "--rounds", "2", *flags])


def test_bench_measures_every_stage(tiny_files, capsys):
    assert bench(tiny_files(dtype="F16"), "--json", "--no-accelerate") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["threads"], report["kernels"]) == (1, None)
    assert {"tile_seconds", "prefill_tokens_per_second", "generation_x8_tokens_per_second"} < set(
        report["results"]
    )
    assert all(len(values) == 2 and min(values) > 0 for values in report["results"].values())


def test_bench_leaves_out_what_the_model_cannot_do(tiny_files, capsys):
    assert bench(tiny_files("text"), "--context-size", "400") == 0
    measured = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert measured == [f"{work}_tokens_per_second" for work in ("prefill", "generation_x1", "generation_x4")]
