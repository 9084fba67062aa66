from hypothesis import given, settings
from hypothesis import strategies as st

from nblaunch.spec.settings import Arguments

WORDS = st.lists(
    st.sampled_from(["--a", "--a-b=1", "--lr", "-b4", "-1", "--", "x=1", "+y.z=", "", "a b", "-"])
    | st.text("-=_a1 \n", max_size=5)
)


@settings(derandomize=True, database=None, deadline=None)
@given(WORDS)
def test_words_come_back_as_typed_and_an_edit_reads_back(words):
    arguments = Arguments.of(words)
    assert arguments.words() == words
    arguments.set("--lr", 0.5)
    assert Arguments.of(arguments.words()).get("--lr") == "0.5"


def test_edits_of_one_flag_are_one_change():
    arguments = Arguments.of(["--max-steps=1", "--lr", "2"])
    for key, value in [("--max_steps", 5), ("--max_steps", 9), ("--lr", 3), ("--lr", 2)]:
        arguments.set(key, value)
    assert list(map(str, arguments.changes)) == ["--max-steps: 1 → 9"]
