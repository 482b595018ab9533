"""Zero-shot classification: one row for each label, on a model trained for entailment."""

import torch
from pydantic import Field, field_validator
from transformers import AutoModelForSequenceClassification

from carpool.errors import SetupError
from carpool.models.checkpoint import Checkpoint
from carpool.settings import Settings
from carpool.tasks.task import Encoded
from carpool.tasks.tensors import Outputs
from carpool.tasks.text import TextOptions, TextTask, read_text


class ZeroShotOptions(TextOptions):
    """The parameters of `zero-shot-classification`."""

    candidate_labels: list[str] = Field(min_length=1, max_length=256)
    hypothesis_template: str = Field("This example is {}.", pattern=r"\{\}", max_length=1000)
    multi_label: bool = False

    @field_validator("candidate_labels", mode="before")
    @classmethod
    def _split_at_commas(cls, labels: object) -> object:
        if isinstance(labels, str):
            return [label.strip() for label in labels.split(",") if label.strip()]
        return labels


class ZeroShotClassification(TextTask[ZeroShotOptions]):
    """The task that ranks a request's own labels by how well a text entails each."""

    options_type = ZeroShotOptions
    auto_class = AutoModelForSequenceClassification
    reads_first_token_only = True

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        labels = self.config.id2label
        entailing = [number for number in labels if labels[number].lower().startswith("entail")]
        if not entailing:
            raise SetupError(f"{settings.model_id} has no entailment label; use an NLI model")
        self._entailment: int = entailing[0]

    def encode(self, item: object, options: ZeroShotOptions) -> Encoded:
        text, labels = read_text(item), options.candidate_labels
        hypotheses = [options.hypothesis_template.replace("{}", label, 1) for label in labels]

        def finish(outputs: list[Outputs]) -> object:
            logits = torch.stack([logits for (logits,) in outputs])
            if options.multi_label or len(labels) == 1:
                contradiction = -1 if self._entailment == 0 else 0
                scores = (logits[:, self._entailment] - logits[:, contradiction]).sigmoid()
            else:
                scores = logits[:, self._entailment].softmax(dim=0)
            ranked, order = scores.sort(descending=True)
            names = [labels[number] for number in order.tolist()]
            return {"sequence": text, "labels": names, "scores": ranked.tolist()}

        premise = self.tokenize(text)
        pairs = [[premise, self.tokenize(read_text(each, "a label"))] for each in hypotheses]
        return Encoded([self.row(pair, options, cut_only_first=True) for pair in pairs], finish)
