from contextlib import ExitStack
from functools import cache

import pytest

import llamavision as lv
from tests.tool_calls.models import KINDS, write_model


@pytest.fixture(scope="package")
def load_kind(tmp_path_factory):
    with ExitStack() as models:

        @cache
        def load(name):
            files = write_model(name, tmp_path_factory.mktemp("tools"))
            return models.enter_context(lv.load(files, threads=1, context_size=8192))

        yield load


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def model(load_kind, kind):
    return load_kind(kind)
