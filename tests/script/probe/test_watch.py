"""Code that implements or calls the plug-in interface may use either name of what has two."""

from halfcheck import Piece, Shard, Watch


def test_a_watch_that_implements_only_doubt_gets_the_newer_methods():
    reasons = []

    class OwnWatch(Watch):
        def doubt(self, reason):
            reasons.append(reason)

    watch = OwnWatch()
    with watch.expecting_promise("a framework", list):
        watch.mark_inconclusive("a hook")
    assert reasons == ["a hook"]


def test_a_piece_is_a_shard():
    assert Piece is Shard
