"""The whole way from an installed GPU backend to a device, or to the reason why there is none."""

import json
import shutil

import pytest

from tests.packaging.installs import ROOT

TRY_DEVICES = """
import json, sys, warnings, llamavision as lv
outcome = {}
for device in ["cuda", "gpu", "auto", "cpu"]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = lv.load(sys.argv[1], mmproj=False, device=device, threads=1)
            result = [model.device, len(model.generate("Hi", max_tokens=2).tokens)]
        except lv.DeviceError as error:
            result = str(error)
    outcome[device] = result, [f"{warning.filename}: {warning.message}" for warning in caught]
print(json.dumps(outcome))
"""

COUNT_GRAPHS = """
import ctypes, json, sys, numpy, llamavision as lv
lv.devices()
counter, counts = ctypes.c_int.in_dll(ctypes.CDLL(sys.argv[1]), "graphs_computed"), []
for options in json.loads(sys.argv[4]):
    model = lv.load(sys.argv[2], mmproj=sys.argv[3], threads=1, **options)
    counter.value = 0
    image = model.encode_image(numpy.zeros((32, 32, 3), "uint8"))
    vision, counter.value = counter.value, 0
    model.generate("Hi", image, max_tokens=2)
    counts.append([model.device, counter.value > 0, model.vision_device, vision > 0])
print(json.dumps(counts))
"""


@pytest.mark.parametrize(
    ("companion", "driver", "jetpack", "words"),
    [
        ({"build": "0.0.1+abc"}, {}, "", ["build 0.0.1+abc", '--find-links wheelhouse ".[cuda13]"']),
        ({"toolkit": None}, {}, "", ["manifest cannot be read", ".[cuda13]"]),
        ({}, {"cuda": 12040}, "", ["has CUDA 12.4", "580", ".[cuda12]"]),
        ({"extra": "cuda12", "toolkit": "12.8.93"}, {"cuda": 12020}, "", ["has CUDA 12.2", "550"]),
        ({}, {"gpus": ""}, "7", ["groups video and render", "--group-add"]),
        ({}, {"gpus": "86"}, "", ["Stand-in 0 has compute capability 8.6", "LLAMAVISION_BACKEND=cuda"]),
        ({}, {"gpus": ""}, "", ["sees no GPU", "CUDA_VISIBLE_DEVICES"]),
        ({"architectures": ["87"]}, {"gpus": "87"}, "6", ["not for JetPack 6", ".[jetpack6]"]),
        ({"extra": "jetpack6"}, {}, "7", ["not for JetPack 7", ".[cuda]"]),
    ],
    ids=[
        "other-build",
        "bad-manifest",
        "old-driver",
        "driver-cannot-decompress",
        "jetson-user-not-in-render",
        "other-gpu",
        "no-gpu",
        "server-on-orin",
        "orin-on-thor",
    ],
)
def test_an_unfit_companion_is_explained_and_never_loaded(
    install, tiny_files, companion, driver, jetpack, words
):
    install.add_cuda(library="tripwire", **companion)
    install.add_driver(**driver)
    install.environment["LLAMAVISION_JETPACK"] = jetpack
    outcome = json.loads(install.output("-c", TRY_DEVICES, tiny_files().model))

    result, [warning] = outcome["auto"]
    assert result == ["cpu", 2]
    assert warning.startswith("<string>: Running on the CPU.")
    assert outcome["cpu"] == [["cpu", 2], []]
    for message in (outcome["cuda"][0], outcome["gpu"][0], warning):
        assert all(word in message for word in words), message


@pytest.mark.parametrize(("extra", "jetpack"), [("jetpack6", "6"), ("cuda13", "7")])
def test_a_jetsons_integrated_gpu_is_a_gpu(install, tiny_files, extra, jetpack):
    install.add_cuda(extra, architectures=["87-real"])
    install.add_driver("87")
    install.environment["LLAMAVISION_JETPACK"] = jetpack
    outcome = json.loads(install.output("-c", TRY_DEVICES, tiny_files().model))
    assert outcome["cuda"] == outcome["gpu"] == outcome["auto"] == [["cuda:0", 2], []]


def test_each_half_is_computed_where_the_model_says(install, tiny_files):
    library, files = install.add_cuda(), tiny_files()
    install.add_driver("90 90")
    cases = [
        ({}, ["cuda:0", True, "cuda:0", True]),
        ({"device": "cpu"}, ["cpu", False, "cpu", False]),
        ({"vision_device": "cpu"}, ["cuda:0", True, "cpu", False]),
        ({"device": "cpu", "vision_device": "cuda:1"}, ["cpu", False, "cuda:1", True]),
        ({"gpu_layers": 0}, ["cpu", False, "cuda:0", True]),
        ({"device": "CUDA:1", "gpu_layers": 1}, ["cuda:1", True, "cuda:1", True]),
    ]
    options = json.dumps([options for options, _ in cases])
    found = json.loads(install.output("-c", COUNT_GRAPHS, library, files.model, files.mmproj, options))
    assert found == [expected for _, expected in cases]


def test_the_gpu_tests_pass_on_the_stand_in(install):
    install.add_cuda()
    install.add_driver()
    install.environment["PYTHONPATH"] += f":{ROOT}"
    tests = [ROOT / "tests/packaging/test_gpu.py", "-k", "not real_model", "-p", "no:cacheprovider"]
    # Imported first, as pytest would put the checkout before the private copy.
    report = install.output("-c", "import llamavision, pytest; raise SystemExit(pytest.main())", *tests)
    assert "passed" in report
    assert "skipped" not in report


def test_only_the_gpus_that_it_was_built_for_are_offered(install):
    install.add_cuda()
    install.add_driver("61 90")
    report = install.doctor()
    assert [device["name"] for device in report["devices"]] == ["cuda:1", "cpu"]
    assert "Stand-in 0 has compute capability 6.1" in report["backends"][0]["problem"]


def test_the_companion_that_suits_the_driver_is_chosen(install):
    install.add_cuda("cuda13", library="tripwire")
    install.add_cuda("cuda12", toolkit="12.8.93")
    install.add_driver(cuda=12040)
    report = install.output("-m", "llamavision", "doctor")
    assert "cuda (cuda13): not usable" in report
    assert "Update the driver to 580" in report
    assert "cuda (cuda12): loaded" in report
    assert "cuda:0: StandIn0" in report


def test_a_source_build_comes_before_a_companion(install):
    install.add_cuda(library="tripwire")
    install.add_cuda(folder=install.lib)
    install.add_driver()
    assert install.device_names() == ["cuda:0", "cpu"]


def test_nvidias_libraries_are_taken_from_any_folder_of_the_path(install, stand_in, tmp_path):
    install.add_cuda()
    install.add_driver()
    (folder := tmp_path / "other/nvidia/cu13/lib").mkdir(parents=True)
    shutil.copy(stand_in("driver"), folder / "libcublas.so.13")
    install.environment["PYTHONPATH"] += f":{tmp_path / 'other'}"
    maps = install.output(
        "-c", "import llamavision as lv; lv.devices(); print(open('/proc/self/maps').read())"
    )
    assert str(folder / "libcublas.so.13") in maps


def test_doctor_says_why_each_backend_failed(install, stand_in):
    (install.lib / "libggml-vulkan.so").write_text("cut short")
    shutil.copy(stand_in("gpu"), install.lib / "libggml-opencl.so")
    shutil.copy(stand_in("driver"), install.lib / "libggml-sycl.so")
    install.environment["STAND_IN_GPUS"] = ""
    problems = {backend["name"]: backend["problem"] for backend in install.doctor()["backends"]}
    assert "libggml-vulkan.so: file too short" in problems["vulkan"]
    assert "Adreno" in problems["opencl"]
    assert "ggml_backend_init" in problems["sycl"]
    assert problems["cpu"] is None


@pytest.mark.parametrize(
    ("jetpack", "words"),
    [
        ("", ["Stand-in 0 has no CUDA backend", "install NVIDIA's CUDA toolkit", 'wheelhouse ".[cuda]"']),
        ("6", ["Jetson's GPU has no CUDA backend", "apt install nvidia-jetpack", 'wheelhouse ".[jetpack6]"']),
    ],
)
def test_a_gpu_with_no_backend_is_pointed_out(install, tiny_files, jetpack, words):
    install.add_driver()
    # Starting CUDA would fail. It must not be started, as that would take it from forked children.
    install.environment |= {"LLAMAVISION_JETPACK": jetpack, "STAND_IN_STATUS": "999"}
    outcome = json.loads(install.output("-c", TRY_DEVICES, tiny_files().model))
    result, [warning] = outcome["auto"]
    assert (result, outcome["cpu"]) == (["cpu", 2], [["cpu", 2], []])
    for message in (install.doctor()["advice"], warning, outcome["gpu"][0]):
        assert all(word in message for word in words), message
    assert words[-1] in outcome["cuda"][0]


@pytest.mark.parametrize("hidden", [{"STAND_IN_GPUS": ""}, {"CUDA_VISIBLE_DEVICES": ""}], ids=str)
def test_a_driver_with_no_gpu_to_use_gets_no_advice(install, hidden):
    install.add_driver()
    install.environment |= hidden
    assert (install.doctor()["advice"], chosen(install, "auto")) == (None, ["cpu"])


CHOSEN = """
import sys, llamavision as lv
from llamavision._core import choose_device
for wanted in sys.argv[1:]:
    try:
        print(choose_device(wanted))
    except lv.DeviceError as error:
        print(error)
"""


def chosen(install, *wanted):
    return install.output("-W", "error", "-c", CHOSEN, *wanted).splitlines()


def test_the_vulkan_companion_serves_unless_there_is_cuda(install):
    assert "LLAMAVISION_BACKEND=vulkan" in chosen(install, "vulkan")[0]
    install.add_vulkan()
    assert chosen(install, "auto", "gpu", "vulkan") == ["vulkan:0"] * 3
    install.add_cuda()
    install.add_driver()
    assert chosen(install, "auto", "gpu", "vulkan") == ["cuda:0", "cuda:0", "vulkan:0"]


def test_a_software_device_is_used_only_by_name(install):
    install.add_vulkan("llvmpipe (LLVM 19.1.7, 256 bits)")
    auto, gpu, named = chosen(install, "auto", "gpu", "vulkan")
    assert (auto, named) == ("cpu", "vulkan:0")
    assert "software driver" in gpu


@pytest.mark.parametrize(
    ("changes", "gpus", "words"),
    [({"build": "0.0.1+abc"}, "00", '".[vulkan]"'), ({}, "", "no GPU with a driver for Vulkan")],
)
def test_an_unfit_vulkan_companion_is_explained(install, changes, gpus, words):
    install.add_vulkan(**changes)
    install.environment["STAND_IN_GPUS"] = gpus
    assert words in chosen(install, "vulkan")[0]


def test_the_environment_says_what_auto_means(install):
    install.add_vulkan()
    install.environment["LLAMAVISION_DEVICE"] = "CPU"
    assert chosen(install, "auto", "gpu") == ["cpu", "vulkan:0"]
    install.environment["LLAMAVISION_DEVICE"] = "cuda"
    assert "'cuda', which LLAMAVISION_DEVICE names" in chosen(install, "auto")[0]
