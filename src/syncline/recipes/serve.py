"""`syncline serve`: a model behind the agents' endpoint, with no training."""

import os
import secrets
import signal
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from syncline.config.algorithm import AlgorithmConfig
from syncline.config.roles import RolesConfig
from syncline.config.schema import Config
from syncline.driver.groups import training_sampling
from syncline.episodes.endpoint.callers import OpenCaller
from syncline.episodes.endpoint.queue import SamplerQueue
from syncline.episodes.endpoint.server import Endpoint, is_loopback, listen
from syncline.episodes.endpoint.tokens import ServedModel
from syncline.errors import InputError
from syncline.run.results import for_evaluation
from syncline.runtime.inputs import Inputs, read_model
from syncline.runtime.loading import starting_weights
from syncline.runtime.runtime import Runtime

KEY_VARIABLE = "SYNCLINE_API_KEY"
_PASSES = {"cpu": 2, "cuda": 16}  # between two looks at new requests


def read_served(config: Config) -> tuple[Inputs, ServedModel]:
    """Of the config it takes the model, with any starting weights, the sampler, and the defaults for a chat."""
    config = for_evaluation(config).model_copy(
        update={"algorithm": AlgorithmConfig(), "roles": RolesConfig()}
    )
    inputs = read_model(config, trains=False)
    name, size = Path(config.model.path).name, inputs.spec.config.vocab_size
    return inputs, ServedModel(
        name,
        inputs.tokenizer,
        inputs.end_token_ids,
        inputs.max_length,
        size,
        inputs.processor,
        inputs.defaults,
    )


def open_caller(runtime: Runtime, model: ServedModel, queue: SamplerQueue) -> OpenCaller:
    runtime.sync(0)
    return OpenCaller(
        model,
        queue,
        training_sampling(runtime.config),
        runtime.config.rollout.max_completion_length,
        check=runtime.workers.require_support,
        streams_live=not runtime.inputs.spec.general,  # which would compute its prompt again for each piece
    )


def serve(config: Config, host: str, port: int, say: Callable[[str], None]) -> NoReturn:
    """Until it is interrupted."""
    try:
        listening = listen(host, port)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Can't listen on {host}, port {port} ({error}). Choose another --host or --port."
        ) from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or a container's first process ignores it
    with listening:
        key = os.environ.get(KEY_VARIABLE, "")
        if not key and not is_loopback(listening.getsockname()[0]):
            key = secrets.token_hex(16)
            say(f"Other machines can reach {host}, so clients need this key (or set {KEY_VARIABLE}): {key}")
        inputs, model = read_served(config)
        with Runtime.open(inputs, starting_weights(inputs)) as runtime:
            caller = open_caller(runtime, model, queue := SamplerQueue(runtime))

            def find(given: str) -> OpenCaller | None:
                return caller if not key or secrets.compare_digest(ascii(given), ascii(key)) else None

            with closing(Endpoint(listening, find, is_keyless=not key)) as endpoint:
                say(f"Serving {inputs.config.checkpoint.load_from or config.model.path} at {endpoint.url}")
                while True:
                    try:
                        queue.work(_PASSES[inputs.topology.device_type])
                    except InputError as error:
                        queue.refuse_longest(error)
