"""The refusal of a model that cannot take new classes in a job."""

from tapwise_lowering.errors import InputError


def refusal(cause: str) -> InputError:
    return InputError(
        f"head: {cause}. Export the model again with `tapwise export --classes NAME,NAME`, which builds it "
        "with the new classes and keeps its other weights, and train that without `head`."
    )
