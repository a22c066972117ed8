from syncline.config.document import to_yaml


def dump_config(config):
    """YAML with every key, which loads back to an equal Config."""
    return to_yaml(config.model_dump(by_alias=True))
