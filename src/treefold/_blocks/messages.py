"""Protocol buffers as nested dicts. The protobuf package is needed only here."""

from functools import partial
from typing import Any

from treefold._blocks.inputs import InputTransform


class SerializedMessageToTree(InputTransform):
    """Parses the bytes of a protocol buffer into nested dicts. It needs `treefold[protobuf]`.

    A repeated field gives a list, an unset one None, and an enum a dict of `name`, `index` and
    `number`. A field that does not track whether it is set gives its default.

    Args:
        message_type_name: The full name of a message whose generated module has been imported.

    Raises:
        TypeError: The name is not a string.

    Examples:
        >>> from google.protobuf.duration_pb2 import Duration
        >>> block = td.SerializedMessageToTree("google.protobuf.Duration")
        >>> block.eval(Duration(seconds=3).SerializeToString())
        {'seconds': 3, 'nanos': 0}
    """

    def __init__(self, message_type_name: str, name: str | None = None) -> None:
        if not isinstance(message_type_name, str):
            raise TypeError(f"a message type is given by name, not as {message_type_name!r:.60}")
        super().__init__(partial(_parse, message_type_name), name)


def _parse(type_name: str, data: bytes) -> dict[str, Any]:
    from google.protobuf import descriptor_pool, message_factory

    descriptor = descriptor_pool.Default().FindMessageTypeByName(type_name)
    root: dict[str, Any] = {}
    unread = [(message_factory.GetMessageClass(descriptor).FromString(data), root)]

    def convert(field: Any, value: Any) -> Any:
        if field.message_type:
            unread.append((value, {}))
            return unread[-1][1]
        if field.enum_type:
            known = field.enum_type.values_by_number.get(value)
            return {"name": known and known.name, "index": known and known.index, "number": value}
        return value

    for message, tree in unread:
        for field in message.DESCRIPTOR.fields:
            value = getattr(message, field.name)
            if field.message_type and field.message_type.GetOptions().map_entry:
                inner = field.message_type.fields_by_name["value"]
                tree[field.name] = [
                    {"key": k, "value": convert(inner, value[k])} for k in sorted(value)
                ]
            elif field.is_repeated:
                tree[field.name] = [convert(field, item) for item in value]
            else:
                unset = field.has_presence and not message.HasField(field.name)
                tree[field.name] = None if unset else convert(field, value)
    return root
