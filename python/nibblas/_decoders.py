"""Which of transformers' classes predicts a model's next token."""

from typing import Any

import transformers

_AUTO_CLASSES = "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM"


def decoder_class(config: Any) -> Any:
    """Return an Auto class, or None if the model is no decoder."""
    text = config.get_text_config()
    is_masked = type(text) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder or (is_masked and not getattr(text, "is_decoder", False)):
        return None
    classes = (getattr(transformers, name) for name in _AUTO_CLASSES)
    return next((each for each in classes if type(config) in each._model_mapping), None)
