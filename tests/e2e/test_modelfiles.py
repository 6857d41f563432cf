"""`puna create`, `show` and `check`, and the examples in modelfiles/."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support.harness import assistant, system, user
from tests.support.scripted_gguf import write_model

EXAMPLES = Path(__file__).parents[2] / "modelfiles"
LLAMA3_TOKENS = ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
MODELFILE = '''FROM hf.co/HuggingFaceTB/SmolLM2-360M-Instruct
SYSTEM """Say "hi",
  briefly."""
PARAMETER num_predict 2
PARAMETER logit_bias {"7": -5}
PARAMETER stop " x"
MESSAGE user One
LICENSE MIT
'''


@pytest.fixture(scope="module", autouse=True)
def default_model(server):
    return server.create(name="hf.co/HuggingFaceTB/SmolLM2-360M-Instruct")


def create(server, name, path):
    result = server.puna("create", name, "-f", path)
    assert (result.returncode, result.stderr) == (0, "")
    return name


def saved(folder, text, encoding="utf-8"):
    (folder / "Modelfile").write_bytes(text.encode(encoding))
    return folder / "Modelfile"


def recipe(server, model):
    shown = server.call("/api/show", model=model)
    return [shown[key] for key in ("template", "system", "parameters", "messages", "license")]


def test_a_modelfile_round_trips_however_it_was_saved(server, tmp_path):
    clean = create(server, "clean", saved(tmp_path, MODELFILE))
    assert server.generate(clean)["response"] == "Hello,"
    windows = create(server, "windows", saved(tmp_path, MODELFILE.replace("\n", "\r\n"), "utf-16"))
    again = create(
        server, "again", saved(tmp_path, server.puna("show", "--modelfile", clean).stdout)
    )
    assert recipe(server, windows) == recipe(server, again) == recipe(server, clean)
    assert re.search(r"num_predict +2", server.puna("show", clean).stdout)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("PARAMETER num_predcit 2", "num_predict"),
        ("PARAMETER top_p -7", "top_p"),
        ("TEMPLATE {{ if .Prompt }}", "invalid template"),
        ("ADAPTER ./lora.gguf", "ADAPTER"),
    ],
)
def test_a_fault_is_named_by_its_line(server, default_model, tmp_path, line, named):
    result = server.puna("create", "bad", "-f", saved(tmp_path, f"FROM {default_model}\n\n{line}"))
    assert result.returncode == 1
    assert "line 3" in result.stderr
    assert named in result.stderr


@pytest.mark.parametrize("source", ["./missing.gguf", "./Modelfile"])
def test_a_from_that_leads_nowhere_is_named_by_its_line(server, tmp_path, source):
    result = server.puna("create", "bad", "-f", saved(tmp_path, f"# Mine\nFROM {source}"))
    assert "line 2" in result.stderr
    assert source.removeprefix("./") in result.stderr


def test_the_llama3_example_prompts_as_llama3_expects_and_ends(server, tmp_path):
    weights = tmp_path / "Meta-Llama-3-8B-Instruct.Q4_K_M.gguf"
    script = ["Hello", "<|eot_id|>", " and on"]
    write_model(weights, script, then="repeat", chat_template=None, control_tokens=LLAMA3_TOKENS)
    model = create(server, "llama3", shutil.copy(EXAMPLES / "llama3.Modelfile", tmp_path))
    header = "<|start_header_id|>{}<|end_header_id|>\n\n".format
    prompt = f"{header('system')}Rule<|eot_id|>{header('user')}Hi<|eot_id|>{header('assistant')}"
    assert server.rendered(model, system("Rule"), user("Hi")) == prompt
    assert server.rendered(model, system("Rule"), user("Hi"), assistant("So")) == prompt + "So"
    reply = server.chat(model)
    assert (reply["message"]["content"], reply.get("warnings")) == ("Hello", None)


def test_the_persona_example_puts_its_system_prompt_and_exchange_first(server):
    prompt = server.rendered(create(server, "guide", EXAMPLES / "persona.Modelfile"))
    assert re.search("system\nYou are a mountain guide.*pack.*water.*user\nHi", prompt, re.DOTALL)


def test_the_jinja_example_tells_the_date(server):
    model = create(server, "dated", EXAMPLES / "jinja.Modelfile")
    expected = (
        r"<\|im_start\|>system\nToday is \d{4}-\d\d-\d\d\. Rule<\|im_end\|>\n"
        r"<\|im_start\|>user\nHi<\|im_end\|>\n<\|im_start\|>assistant\n"
    )
    assert re.fullmatch(expected, server.rendered(model, system("Rule"), user("Hi")))


def test_check_explains_a_sound_model_without_loading_it(server):
    model = server.create(["Checked"])
    result = server.puna("check", model)
    assert result.returncode == 0
    for part in (
        "gguf (Jinja)",
        "⟦<|im_start|>⟧user",
        "<|im_end|> (4)",
        "2048 trained",
        "No faults",
    ):
        assert part in result.stdout
    assert model not in server.names("/api/ps")


def test_check_fails_on_a_broken_template_in_the_gguf(server):
    result = server.puna("check", server.create(gguf={"chat_template": "{% broken"}))
    assert result.returncode == 1
    assert re.search("FAULT .*ChatML.*broken", result.stdout)


def test_check_of_a_modelfile_names_the_lines_to_change_and_leaves_no_model(
    server, default_model, tmp_path
):
    text = f"FROM {default_model}\nTEMPLATE {{{{ .Prompt }}}}<|eot_id|>\nPARAMETER num_ctx 8279"
    before = server.names()
    result = server.puna("check", saved(tmp_path, text))
    assert result.returncode == 1
    assert re.search(r"FAULT .*<\|eot_id\|>.*\n.*line 2", result.stdout)
    assert re.search(r"NOTE .*8279.*2048.*\n.*line 3", result.stdout)
    assert server.names() == before


def test_an_early_llama3_gguf_is_repaired_at_load_and_says_so(server, tmp_path):
    filler = [f"<|reserved_{number}|>" for number in range(128_009 - 3)]
    tokens = (*filler, "<|eot_id|>")
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    path = write_model(
        tmp_path / "m.gguf", ["Hello"], control_tokens=tokens, chat_template=template
    )
    key = b"tokenizer.ggml.eos_token_id\x04\0\0\0"
    path.write_bytes(
        path.read_bytes().replace(key + b"\2\0\0\0", key + (128_001).to_bytes(4, "little"))
    )
    model = server.create_from(path)
    reply = server.chat(model, _debug_render_only=True)
    assert reply["_debug_info"]["rendered_template"] == "Hi<|eot_id|>"
    assert "repaired" in reply["warnings"][0]
    assert server.call("/api/show", model=model)["warnings"] == reply["warnings"]
