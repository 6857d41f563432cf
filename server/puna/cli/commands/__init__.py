"""Every command, with its arguments and its help.

Each imports its own code when it runs: the server has no use for a client's, nor a client for its.
"""
