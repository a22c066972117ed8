from syncline.runtime.inputs import read_model
from syncline.vllm.settings import vllm_settings


def settings_of(config):
    return vllm_settings(config, read_model(config).topology)
