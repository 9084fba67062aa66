import pytest

from tests.rank.ranks import ThisRank


@pytest.fixture
def rank(folder):
    with pytest.MonkeyPatch.context() as patch:
        rank = ThisRank(patch)
        rank.reset()
        yield rank
    rank.reset()
