"""What is public changes only on purpose."""

from tests.release.surface import SNAPSHOT, describe


def test_nothing_public_changes_by_accident():
    expected = SNAPSHOT.read_text().splitlines()
    assert list(describe()) == expected, "If this is meant, run: python -m tests.release.surface"
