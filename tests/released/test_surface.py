"""A program that follows the user docs of a release keeps working."""

from released.surface import offered, promised


def test_everything_that_the_last_release_documented_is_still_there():
    assert ("stepscope.Profile.ops()", "by_shape?") in promised()
    remedy = "keep these, or put the upgrade step into CHANGELOG.md and take them out of surface.txt"
    assert sorted(promised() - set(offered())) == [], remedy
