"""What each `output.kind` makes of a model's output. A new kind is a file here and a row of `TASKS`."""

from tapwise_export.media.tasks import boxes, classes, depth, image, mask, tensor
from tapwise_export.media.tasks.task import Task

TASKS: dict[str, Task] = {
    "labels": classes.Classes(),
    "classes": classes.Classes(),
    "mask": mask.Mask(),
    "depth": depth.Depth(),
    "image": image.Image(),
    "boxes": boxes.Boxes(),
    "tensor": tensor.Tensor(),
}
FOR_INTEGERS: dict[str, Task] = {
    "labels": classes.ClassIds(),
    "classes": classes.ClassIds(),
    "mask": mask.MaskBits(),
}
"""What stands in where the model's output is whole numbers."""
