"""`llamavision doctor --check`"""

import json

import pytest

from llamavision._cli.device_check import MAX_ERROR, relative_error, run_steps, write_tiny_model


def test_the_limit_tells_another_picture_from_the_right_one(tmp_path):
    models = {"Q8_0": write_tiny_model(tmp_path, "Q8_0")}
    right, wrong = (run_steps(models, "cpu", seed=seed) for seed in (0, 1))
    assert min(relative_error(wrong[step], right[step]) for step in right) > 3 * MAX_ERROR


@pytest.fixture
def with_gpu(install):
    install.add_cuda()
    install.add_driver()
    install.environment["HF_HUB_OFFLINE"] = "1"
    return install


def test_every_device_is_compared_with_the_cpu(with_gpu):
    report = with_gpu.output("-m", "llamavision", "doctor", "--check")
    assert "cuda:0: passed" in report
    assert "cpu: passed" in report
    assert report.count("Q8_0 answer") == 2


@pytest.mark.parametrize(("fault", "problem"), [("wrong", None), ("crash", "It crashed, with status -9.")])
def test_a_faulty_device_fails_and_the_report_goes_on(with_gpu, fault, problem):
    with_gpu.environment["STAND_IN_FAULT"] = fault
    result = with_gpu.python("-m", "llamavision", "doctor", "--check", "--json")
    gpu, cpu = json.loads(result.stdout)["checks"]
    assert (result.returncode, gpu["passed"], gpu["problem"], cpu["passed"]) == (1, False, problem, True)
