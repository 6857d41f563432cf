"""From a conversation to a prompt. Text only: nothing here knows of models or processes."""
