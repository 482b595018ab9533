"""Object detection."""

from pydantic import Field

from carpool.jobs.fields import Fields
from carpool.tasks.media import read_image
from carpool.tasks.pipelines import PipelineTask
from carpool.tasks.task import Encoded


class DetectionOptions(Fields):
    """The parameters of `object-detection`."""

    threshold: float = Field(0.5, ge=0, le=1)


class ObjectDetection(PipelineTask[DetectionOptions]):
    """The task that finds labelled boxes in a picture."""

    options_type = DetectionOptions

    def encode(self, item: object, options: DetectionOptions) -> Encoded:
        return self.through_pipeline(read_image(item, self.settings), options.model_dump())
