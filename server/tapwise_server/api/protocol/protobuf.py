"""Protocol Buffers messages from a short description, with no generated code."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def message_classes(
    package: str, messages: Mapping[str, str], enums: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    """A message is its fields, as `string name 1, int64[] shape 2`. Types that end in `?` are alternatives.

    The classes get a pool of their own, since other libraries put the same names in the default one.
    """
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto3")
    for name, values in enums.items():
        enum = file.enum_type.add(name=name)
        for number, value in enumerate(values):
            enum.value.add(name=value, number=number)
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for kind, label, place in (entry.split() for entry in fields.split(", ") if entry):
            added = message.field.add(name=label, number=int(place))
            added.label = field.LABEL_REPEATED if kind.endswith("[]") else field.LABEL_OPTIONAL
            if kind.endswith("?"):  # one of the message's alternatives
                added.oneof_index = 0
                if not message.oneof_decl:
                    message.oneof_decl.add(name="choice")
            if (kind := kind.rstrip("[]?")).islower():
                added.type = field.Type.Value(f"TYPE_{kind.upper()}")
            else:
                added.type = field.TYPE_MESSAGE if kind in messages else field.TYPE_ENUM
                added.type_name = f".{package}.{kind}"
    pool = descriptor_pool.DescriptorPool()
    found = pool.AddSerializedFile(file.SerializeToString()).message_types_by_name
    return {name: message_factory.GetMessageClass(found[name]) for name in messages}
