"""The extras, the companions' recipes and the loader must agree."""

import sys

import pytest
from packaging.requirements import Requirement

import llamavision as lv
from llamavision._core.backends.loader import COMPANIONS
from tests.packaging.installs import ROOT

tomllib = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")


def recipe(folder):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())


def required(extra, machine):
    requirements = map(Requirement, recipe(".")["project"]["optional-dependencies"][extra])
    wanted = (
        one for one in requirements if not one.marker or one.marker.evaluate({"platform_machine": machine})
    )
    return [f"{one.name}{one.specifier}" for one in wanted]


@pytest.mark.parametrize("extra", COMPANIONS)
def test_each_extra_pins_its_companion_to_this_version(extra):
    companion = recipe(f"wheels/{extra}")
    assert companion["project"]["version"] == recipe(".")["project"]["version"] == lv.__version__
    assert required(extra, "aarch64") == [f"{companion['project']['name']}=={lv.__version__}"]
    assert companion["tool"]["scikit-build"]["cmake"]["define"]["LLAMAVISION_COMPANION"] == extra
    assert bool(companion["project"]["dependencies"]) == bool(COMPANIONS[extra].nvidia_libraries)


@pytest.mark.parametrize(("machine", "extra"), [("x86_64", "cuda12"), ("aarch64", "cuda13")])
def test_the_plain_extra_chooses_by_processor(machine, extra):
    assert required("cuda", machine) == required(extra, machine)
