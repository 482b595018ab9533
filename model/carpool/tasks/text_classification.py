"""Text classification, of single texts and pairs."""

from typing import Any

from pydantic import PositiveInt
from transformers import AutoModelForSequenceClassification

from carpool.tasks.labels import Activation, ranked_labels
from carpool.tasks.task import Encoded
from carpool.tasks.tensors import Outputs
from carpool.tasks.text import TextOptions, TextTask, read_text_or_pair


class ClassificationOptions(TextOptions):
    """The parameters of `text-classification`."""

    top_k: PositiveInt | None = None
    function_to_apply: Activation | None = None


class TextClassification(TextTask[ClassificationOptions]):
    """The task that gives a text, or a pair of texts, its likeliest labels."""

    options_type = ClassificationOptions
    auto_class = AutoModelForSequenceClassification
    reads_first_token_only = True

    def read_options(self, given: Any) -> ClassificationOptions:
        options: ClassificationOptions = super().read_options(given)
        # A null top_k asks for every label, while an absent one asks for the best.
        if "top_k" in given and given["top_k"] is None:
            return options.model_copy(update={"top_k": self.config.num_labels})
        return options

    def encode(self, item: object, options: ClassificationOptions) -> Encoded:
        def finish(outputs: list[Outputs]) -> object:
            ((logits,),) = outputs
            labels = ranked_labels(logits, self.config, options.function_to_apply, options.top_k)
            return labels if options.top_k else labels[0]

        text, pair = read_text_or_pair(item)
        texts = [self.tokenize(text), self.tokenize(pair)] if pair else [self.tokenize(text)]
        return Encoded([self.row(texts, options)], finish)
