"""Runs the programs that a model writes, isolated and within limits.

    caller (client.py) -> server (server.py) -> a program, and beside it each test (programs.py)

The server and its forks import only the standard library, and the few modules of ours that they need.
"""
