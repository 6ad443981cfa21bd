"""A multipart form's files."""

from typing import NamedTuple

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

from tapwise_export.errors import TooLargeError
from tapwise_lowering.errors import InputError
from tapwise_server.serving.payloads import Chunks


class Part(NamedTuple):
    field: str
    filename: str
    data: bytes


def parts(body: Chunks, content_type: str, most: int) -> list[Part]:
    """In memory, where the body is already."""
    found: list[Part] = []
    ended: list[bool] = []

    def add(field: bytes | None, filename: bytes | None, data: bytes) -> None:
        if len(found) == most:
            raise TooLargeError(f"a form may hold at most {most:,} files")
        found.append(
            Part((field or b"").decode(errors="replace"), (filename or b"").decode(errors="replace"), data)
        )

    def on_file(file: File) -> None:
        file.file_object.seek(0)
        add(file.field_name, file.file_name, file.file_object.read())

    def on_field(field: Field) -> None:
        add(field.field_name, None, field.value or b"")

    boundary = parse_options_header(content_type)[1].get(b"boundary")
    try:
        parser = FormParser(
            "multipart/form-data",
            on_field,
            on_file,
            lambda: ended.append(True),
            boundary,
            config={"MAX_MEMORY_FILE_SIZE": body.size + 1},
        )
        for chunk in body.parts:
            parser.write(bytes(chunk))
    except FormParserError as error:
        raise InputError(f"the form cannot be read: {error}") from None
    if not ended:
        raise InputError("the form is cut short: it has no closing boundary")
    return found
