"""What plain transformers says about one input, alone, in float32."""

from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer


class Oracle:
    def __init__(self, model_id):
        config = AutoConfig.from_pretrained(model_id)
        self.has_encoder = config.is_encoder_decoder
        auto_class = AutoModelForSeq2SeqLM if self.has_encoder else AutoModelForCausalLM
        self.model = auto_class.from_pretrained(
            model_id, dtype=torch.float32, attn_implementation="eager"
        )
        self.tokenizer = AutoTokenizer.from_pretrained(model_id)
        self._known = {}

    def encode(self, prompt):
        return self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt

    def sequences(self, prompt, **options):
        """The new tokens of each returned sequence, up to and including its end token."""
        key = repr((prompt, sorted(options.items())))
        if key not in self._known:
            self._known[key] = self._generate(self.encode(prompt), options)
        return self._known[key]

    def ids(self, prompt, **options):
        return self.sequences(prompt, **options)[0]

    def text(self, prompt, **options):
        return self.decode(self.ids(prompt, **options))

    def decode(self, ids):
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def _generate(self, prompt, options):
        if "max_length" not in options:
            options = {"max_new_tokens": 30, **options}
        ids = torch.tensor([prompt])
        output = self.model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        eos = options.get("eos_token_id", self.model.generation_config.eos_token_id)
        ends = eos if isinstance(eos, list) else [eos]
        rows = output[:, 1 if self.has_encoder else len(prompt) :].tolist()
        return [
            next((row[: n + 1] for n, token in enumerate(row) if token in ends), row)
            for row in rows
        ]


oracle = cache(Oracle)


def token_ids(result):
    """The ids in one of Carpool's results that has details."""
    return [token["id"] for token in result["details"]["tokens"]]
