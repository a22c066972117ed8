"""A stand-in for the `vllm` program: it starts a helper, notes how it was run, and relays to a mock server."""

import json
import multiprocessing.resource_tracker
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.client import HTTPConnection

REFUSALS = {
    "--enable-return-routed-experts --no-enable-prefix-caching": "AuxOutput Connector requires prefix caching.",
    "--return-sampling-mask raw_logprobs": "sampling distribution replay requires logprobs_mode",
}


def pump(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def relay(listener, family, address):
    with suppress(OSError):
        while True:
            client, server = listener.accept()[0], socket.socket(family)
            server.connect(address)
            for ends in ((client, server), (server, client)):
                threading.Thread(target=pump, args=ends, daemon=True).start()


def main():
    notes, mock_port, *arguments = sys.argv[1:]
    if "--nonsense" in arguments:
        sys.exit(
            f"vllm: error: unrecognized arguments: {' '.join(arguments[arguments.index('--nonsense') :])}"
        )
    for words, reason in REFUSALS.items():
        if set(words.split()) <= set(arguments):
            sys.exit(
                f"ValidationError: 1 validation error\n  Value error, {reason} [type=value_error, input_value=]"
            )
    options = dict(zip(arguments, arguments[1:], strict=False))  # noqa: RUF007
    mock = HTTPConnection("127.0.0.1", int(mock_port))
    mock.request("POST", "/start", json.dumps([*arguments, ""]))
    if (answer := mock.getresponse()).status != 200:
        sys.exit(f"ValueError: {answer.read()}")
    multiprocessing.resource_tracker.ensure_running()  # as starting vLLM's engine does
    for number in (signal.SIGINT, signal.SIGTERM):  # as uvicorn does
        signal.signal(number, lambda *_: os._exit(0))
    helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with open(notes, "a") as file:
        environment = {name: value for name, value in os.environ.items() if name.startswith("VLLM_")}
        print(
            json.dumps({"pids": [os.getpid(), helper.pid], "options": options, "env": environment}), file=file
        )
    listener = socket.create_server(options["--uds"], family=socket.AF_UNIX, backlog=0)  # often full
    relay(listener, socket.AF_INET, ("127.0.0.1", int(mock_port)))


if __name__ == "__main__":
    main()
