import pytest
from tokenizers import Tokenizer, models, processors
from transformers import PreTrainedTokenizerFast

TEMPLATE = (
    "{% if tools is not none %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'narrator' %}{{ raise_exception('unknown role') }}{% endif %}"
    "<{{ message.role }}>{{ message.content }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}"
)


@pytest.fixture
def ascii_tokenizer():
    """One token a character, numbered as in ASCII. Plain text gets the start token 1."""
    core = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    core.post_processor = processors.TemplateProcessing(single="\x01 $A", special_tokens=[("\x01", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE)
