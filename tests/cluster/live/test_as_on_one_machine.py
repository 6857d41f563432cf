"""Cases of one machine, unchanged, on the cluster. Each new model costs a replica's start."""

# ruff: noqa: F401, F403
import pytest

from tests.e2e.test_agents import (
    agent,
    claude,
    gpt,
    llama,
    test_a_tool_loop_ends_and_each_turn_reuses_those_before,
    test_anthropics_stop_reason_says_what_ended_the_reply,
)
from tests.e2e.test_attachments import (
    folder,
    seer,
    test_a_modelfile_adds_an_adapter_that_shares_the_worker_and_no_kv,
    test_a_second_question_about_an_image_is_answered_from_the_cache,
)
from tests.e2e.test_context_shift import (
    endless,
    test_a_reply_that_fills_the_context_goes_on_without_old_turns,
    test_with_nothing_left_to_drop_the_reply_ends_with_length,
)
from tests.e2e.test_embeddings import (
    bert,
    ranker,
    test_a_cross_encoder_gives_berts_own_scores_best_first,
    test_a_text_of_any_length_is_cut_and_named_or_refused_and_named,
    test_each_text_gets_berts_own_vector_at_unit_length,
)
from tests.e2e.test_ollama_layouts import (
    test_a_translation_is_made_once_when_first_needed_and_goes_with_its_blob,
)
from tests.e2e.test_replies import *
from tests.e2e.test_templates import (
    narrow,
    test_a_closing_assistant_message_is_continued,
    test_a_long_chat_loses_its_oldest_turns_and_says_so,
    test_most_turns_of_a_chat_that_is_being_cut_come_from_the_cache,
    test_no_message_can_open_a_turn,
    test_without_truncate_too_long_a_prompt_is_a_400_with_the_numbers,
)
from tests.e2e.test_tools import (
    caller,
    test_a_format_binds_once_the_budget_has_closed_the_thinking,
    test_a_named_tool_is_called_after_the_thinking,
    test_a_regex_or_a_grammar_binds_the_reply_and_overrides_stop_strings,
    test_what_cannot_be_honoured_is_a_400_before_any_stream,
)


@pytest.fixture(scope="module")
def server(front):
    with front() as server:
        yield server


@pytest.fixture(scope="module")
def hello(server):
    return server.create()
