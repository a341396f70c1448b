import pytest
from support import surface


@pytest.mark.parametrize("release", surface.RELEASES, ids=lambda release: release.name)
def test_the_adapters_keep_what_a_release_offered(release):
    assert surface.breaks_since(release, "adapters") == []
