from hypothesis import given
from hypothesis import strategies as st

from puna.engine.detokenizer import Detokenizer
from puna.messages.generate import AnswerStops, Logprob


def deltas(pieces, stops=()):
    reply, found = Detokenizer(tuple(stops)), []
    for token, piece in enumerate(pieces):
        reply.feed(token, piece, Logprob(piece, 0))
        found.append(reply.take())
        if reply.stop_string:
            break
    reply.close()
    return [delta for delta in (*found, reply.take()) if delta]


def texts(pieces, stops=()):
    return [delta.text for delta in deltas(pieces, stops)]


def test_only_what_could_become_a_stop_is_held_back():
    assert texts([b"a <", b"e", b"x>"], ["<end>"]) == ["a ", "<ex>"]


def test_the_earliest_of_two_stops_in_one_token_wins():
    assert texts([b"one, two."], [".", ","]) == ["one"]


def test_an_empty_stop_string_stops_nothing():
    assert texts([b"a", b"b"], [""]) == ["a", "b"]


def test_bytes_that_can_never_be_a_character_are_shown_as_such():
    assert texts([b"a\xff", b"b"]) == ["a\ufffd", "b"]


def test_logprobs_arrive_with_their_text_and_leave_out_the_stop():
    found = deltas([b"a", b"\xc3", b"\xa9", b"ST", b"OP"], ["STOP"])
    pieces = [(delta.text, [entry.piece for entry in delta.logprobs]) for delta in found]
    assert pieces == [("a", [b"a"]), ("é", [b"\xc3", b"\xa9"])]


def test_half_a_character_at_the_end_has_no_text_but_keeps_its_logprob():
    last = deltas([b"a", b"\xc3"])[-1]
    assert (last.text, len(last.logprobs)) == ("", 1)


@given(st.text("abé😀", max_size=20), st.text("abé😀", min_size=1, max_size=4), st.data())
def test_the_text_is_the_same_wherever_the_tokens_are_cut(text, stop, data):
    encoded = text.encode()
    cuts = sorted(data.draw(st.sets(st.integers(0, len(encoded)))))
    pieces = [encoded[a:b] for a, b in zip([0, *cuts], [*cuts, len(encoded)], strict=True)]
    assert "".join(texts(pieces, [stop])) == text.partition(stop)[0]


@given(
    st.text("a<>\n", max_size=8),
    st.text("ab\n", max_size=8),
    st.sampled_from(["a", "\n", "ab"]),
    st.data(),
)
def test_a_stop_string_counts_only_in_the_answer(thought, answer, stop, data):
    start = data.draw(st.sampled_from(["", "\n<a>{}</a>\n\n", "<a>{}</a> <say>", "{}</a><a></a>"]))
    rule = AnswerStops((stop,), "<a>", "</a>", start.startswith("{}"), ("<say>",))
    start, answer = start.format(thought), answer.lstrip() if start else answer + "b"
    reply, text = Detokenizer((), None, rule), start + answer
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)))))
    for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True):
        if not reply.stop_string:
            reply.feed(0, text[a:b].encode())
    reply.close()
    shown = reply.take()
    assert (shown.text if shown else "") == start + answer.partition(stop)[0]
