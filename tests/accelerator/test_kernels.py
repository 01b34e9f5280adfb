"""Each kernel against F32, on odd shapes, strides, values and thread counts, under AddressSanitizer.

LLAMAVISION_TEST_SEEDS sets how many random cases each gets.
"""

import pytest

from llamavision import _core
from tests.accelerator.tools import HERE, QUIRKS, assert_kernel_is_right, build, operations_of

pytestmark = pytest.mark.native


@pytest.fixture(scope="module")
def compare(request):
    folder = build(HERE, request.config.cache.mkdir("accelerator"), f"-Dlibrary_dir={_core.LIBRARY_DIR}")
    return [folder / "compare_kernels", _core.LIBRARY_DIR]


@pytest.mark.parametrize("quirk", QUIRKS)
@pytest.mark.parametrize(
    ("kernels", "operation"), [(one, name) for one in _core.kernel_names() for name in operations_of(one)]
)
def test_kernel_agrees_with_f32(compare, kernels, operation, quirk):
    assert_kernel_is_right(compare, kernels, operation, quirk)
