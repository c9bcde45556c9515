"""A program that was written against a release keeps working. So lines may be added to surface.txt, but never leave."""

from released.surface import HERE, surface

PROMISED = set((HERE / "surface.txt").read_text().splitlines())


def test_every_promise_is_kept_and_every_public_name_is_promised():
    offered = set(surface())
    assert sorted(PROMISED - offered) == [], "users' programs rely on these"
    assert sorted(offered - PROMISED) == [], "make these private, or add them to surface.txt for good"
