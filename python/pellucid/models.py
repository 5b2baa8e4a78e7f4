"""Language models from a folder or the Hugging Face hub: GPT-2 and the Llama family."""

from pellucid._core import Tokenizer
from pellucid._core._models import Cache, Config, Model, Stream, load

__all__ = ["Cache", "Config", "Model", "Stream", "Tokenizer", "load"]
