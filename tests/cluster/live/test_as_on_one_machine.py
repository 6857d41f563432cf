"""Cases of one machine, unchanged, on the cluster. Each new model costs a replica's start."""

# ruff: noqa: F401, F403
import pytest

from tests.e2e.test_attachments import (
    folder,
    seer,
    test_a_modelfile_adds_an_adapter_that_shares_the_worker_and_no_kv,
    test_a_second_question_about_an_image_is_answered_from_the_cache,
)
from tests.e2e.test_embeddings import (
    bert,
    test_a_text_of_any_length_is_cut_and_named_or_refused_and_named,
    test_each_text_gets_berts_own_vector_at_unit_length,
)
from tests.e2e.test_replies import *
from tests.e2e.test_templates import (
    narrow,
    test_a_closing_assistant_message_is_continued,
    test_a_long_chat_loses_its_oldest_turns_and_says_so,
    test_most_turns_of_a_chat_that_is_being_cut_come_from_the_cache,
    test_special_token_text_stays_text_in_user_and_tool_messages_only,
    test_without_truncate_too_long_a_prompt_is_a_400_with_the_numbers,
)


@pytest.fixture(scope="module")
def server(front):
    with front() as server:
        yield server


@pytest.fixture(scope="module")
def hello(server):
    return server.create()
