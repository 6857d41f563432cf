import logging

from puna.api import server_log


def test_an_exceptions_words_in_the_servers_log_cannot_steer_a_terminal():
    error = ValueError("shown\rhidden\x1b[2J")
    record = logging.makeLogRecord({"msg": "failed", "exc_info": (ValueError, error, None)})
    assert server_log._Text().format(record) == "failed\nValueError: shown\\rhidden\\x1b[2J"
