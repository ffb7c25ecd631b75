"""No test passes merely because a message was reworded."""

import re
from pathlib import Path

import pytest
from wording import lacks

BARE = re.compile(
    r'assert \(?"[^"]*" not in .*(stderr|stdout|messages?\b|\.log\b|"detail"|"summary"|communicate)'
)


def test_a_phrase_that_wring_cannot_say_is_refused():
    assert lacks("done", "calibrating") and not lacks("calibrating: 8 samples", "calibrating")
    with pytest.raises(AssertionError, match="never says"):
        lacks("done", "recalibrating")


def test_the_absence_of_a_message_is_asserted_by_lacks():
    assert BARE.search('assert "calibrating" ' + "not in done.stderr")
    lines = (line for path in Path(__file__).parent.glob("*.py") for line in path.open())
    assert [line for line in lines if BARE.search(line)] == []
