"""Which GPUs a CUDA build runs on, which JetPack this is, and what a device's name means."""

import pytest

import llamavision as lv
from llamavision._cli import main
from llamavision._core import choose_device
from llamavision._core.backends import cuda
from llamavision._core.backends.cuda import Build, Driver, Gpu, unsupported_gpus


@pytest.mark.parametrize(
    ("architectures", "gpu", "driver", "refusal"),
    [
        ("90-real", (9, 0), (12, 0), None),
        ("80-real", (8, 9), (12, 8), None),
        ("86-real", (8, 0), (12, 8), "built for 86-real"),
        ("89-real", (9, 0), (12, 8), "built for 89-real"),
        ("90", (9, 0), (12, 0), None),
        ("90", (10, 0), (12, 8), None),
        ("90", (10, 0), (12, 6), "must compile the kernels"),
        ("75-virtual", (7, 5), (12, 4), "must compile the kernels"),
        ("75-virtual", (7, 0), (13, 0), "built for"),
        ("80-virtual 80-real", (8, 0), (12, 0), None),
        ("120a-real", (12, 0), (13, 0), None),
        ("120a", (12, 1), (13, 0), "built for"),
        ("120f-virtual", (12, 1), (13, 0), None),
        ("100f", (12, 0), (13, 0), "built for"),
        # The driver could compile the PTX, but ggml would launch it as if it were 12.0's.
        ("90 120a-real", (12, 1), (13, 0), "built for"),
        ("native", (8, 7), (12, 6), None),
        ("native", (8, 7), (11, 4), "Update the driver to 525"),
    ],
)
def test_which_gpus_a_cuda_12_8_build_runs_on(architectures, gpu, driver, refusal):
    arguments = Build((12, 8), architectures.split()), Driver(driver, [Gpu("A GPU", gpu)])
    if refusal:
        with pytest.raises(lv.DeviceError, match=refusal):
            unsupported_gpus(*arguments)
    else:
        assert unsupported_gpus(*arguments) == {}


@pytest.mark.parametrize(
    ("release", "override", "expected"),
    [
        (
            "# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic, EABI: aarch64\n# KERNEL_VARIANT: oot\n",
            "",
            6,
        ),
        ("# R35 (release), REVISION: 6.0", "", 5),
        ("# R32 (release), REVISION: 7.1", "", 4),
        ("# R38 (release), REVISION: 2.0", "", 7),
        ("# R39 (release), REVISION: 0.0", "", 7),
        ("", "", None),
        (None, "", None),
        (None, "6.2", 6),
        ("# R36 (release), REVISION: 4.3", " 7 ", 7),
    ],
)
def test_jetpack_is_read_from_the_release_file(tmp_path, monkeypatch, release, override, expected):
    monkeypatch.setattr(cuda, "RELEASE_FILE", tmp_path / "nv_tegra_release")
    monkeypatch.setenv("LLAMAVISION_JETPACK", override)
    if release is not None:
        cuda.RELEASE_FILE.write_text(release)
    assert cuda.jetpack() == expected


@pytest.mark.parametrize(("revision", "is_faulty"), [("4.7", True), ("4.4", False)])
def test_the_whole_release_is_shown_and_a_faulty_one_is_named(
    tmp_path, monkeypatch, capsys, revision, is_faulty
):
    monkeypatch.setattr(cuda, "RELEASE_FILE", tmp_path / "nv_tegra_release")
    cuda.RELEASE_FILE.write_text(f"# R36 (release), REVISION: {revision}, GCID: 1, BOARD: generic")
    monkeypatch.setattr("llamavision._cli.commands.doctor.unused_gpu_advice", lambda: None)
    assert main(["doctor"]) == 0
    assert f"jetson linux      36.{revision}\n" in capsys.readouterr().out
    assert ("update JetPack" in cuda.jetson_memory_advice()) == is_faulty


def test_a_wrong_jetpack_override_is_an_error(monkeypatch):
    monkeypatch.setenv("LLAMAVISION_JETPACK", "R36")
    with pytest.raises(lv.DeviceError, match="a version such as 6"):
        cuda.jetpack()


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("sycl", "-DGGML_SYCL=ON"),
        ("tpu", "'auto' and 'gpu'"),
        ("", "'auto'"),
        ("cpu:1", "has .*cpu"),
        (0, "a name"),
    ],
)
def test_a_missing_device_names_the_remedy(name, remedy):
    with pytest.raises(lv.DeviceError, match=remedy):
        choose_device(name)
