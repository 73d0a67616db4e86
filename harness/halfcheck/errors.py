"""The errors that reach users as a sentence, without a traceback."""


class BadInput(Exception):
    """Something that the user gave us is wrong. The message names the cause and the fix."""


class Unavailable(Exception):
    """This machine cannot run the case, which is then skipped. The message says what is missing."""


class NoReference(Exception):
    """A step cannot be taped or replayed, so it cannot be judged. The message says why."""
