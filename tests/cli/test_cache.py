import pytest

from tests.support.harness import system, user

TEXT = "Caf\u00e9 rules:\n" + "".join(f"rule {number}\n" for number in range(50))


@pytest.fixture
def model(real, puna):
    assert puna("cache", "clear").code == 0
    return real.create()


def test_a_warmed_file_is_listed_used_and_cleared(real, puna, model, tmp_path):
    (tmp_path / "rules.txt").write_bytes(TEXT.encode())
    warmed = puna("cache", "warm", model, "-f", tmp_path / "rules.txt", "--pin")
    _, tokens, *rest = warmed.out.split()
    assert (warmed.code, warmed.err, rest) == (0, "", ["tokens,", "pinned"])
    assert int(tokens) > len(TEXT)
    head, row, _ = map(str.split, puna("cache", "list").out.splitlines())
    assert head == ["ID", "MODEL", "TOKENS", "SIZE", "USED", "PINNED"]
    assert (row[2], row[-1]) == (str(int(tokens) + 1), "yes")
    assert real.chat(model, system(TEXT), user("Hi"))["prompt_eval_cached_count"] == int(tokens)
    assert puna("cache", "clear", model).out.startswith("freed ")
    assert puna("cache", "list").out.splitlines()[1].startswith("0 B of ")


def test_a_text_warms_the_same_however_it_was_saved(real, puna, model):
    for data in (
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
    ):
        assert puna("cache", "warm", model, "-f", "-", piped=data).code == 0
    assert len(real.get("/api/cache")["prompts"]) == 1


def test_a_windows_file_is_found_whichever_line_breaks_a_client_sends(real, puna, model):
    windows = TEXT.replace("\n", "\r\n")
    assert puna("cache", "warm", model, "-f", "-", piped=windows.encode()).code == 0
    for text in (TEXT, windows):
        assert real.chat(model, system(text), user("Hi"))["prompt_eval_cached_count"] > len(text)


@pytest.mark.parametrize(
    ("text", "cause"), [(" \n", "it is empty"), ("x" * 9000, "context length")]
)
def test_a_text_that_cannot_be_warmed_is_refused(puna, model, text, cause):
    refused = puna("cache", "warm", model, "-f", "-", piped=text.encode())
    assert refused.code == 1
    assert cause in refused.err
