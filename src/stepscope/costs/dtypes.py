"""Element types, under torch's Python names."""

from collections.abc import Iterable

_FLOAT8 = ("float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz")
FLOAT4_PAIR = "float4_e2m1fn_x2"
# A `dtype` argument is recorded as its number in torch's ScalarType.
_BY_NUMBER = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"])),
    **dict(enumerate(["complex32", "complex64", "complex128", "bool", "qint8", "quint8", "qint32", "bfloat16"], 8)),
    **dict(enumerate(_FLOAT8, 23)),
}

ITEM_SIZES = {
    **dict.fromkeys(("bool", "uint8", "int8", "qint8", "quint8", *_FLOAT8, "float8_e8m0fnu", FLOAT4_PAIR), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "qint32", "float32", "complex32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64", "complex64"), 8),
    "complex128": 16,
}
INDEX_BYTES = ITEM_SIZES["int64"]
_IN_CPP = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "complex<c10::half>": "complex32",
    "complex<float>": "complex64",
    "complex<double>": "complex128",
    "signed char": "int8",
    "unsigned char": "uint8",
    "short": "int16",
    "short int": "int16",
    "unsigned short": "uint16",
    "short unsigned int": "uint16",
    "int": "int32",
    "unsigned int": "uint32",
    "unsigned long": "uint64",
    "long unsigned int": "uint64",
    **dict.fromkeys(("long", "long int", "long long", "__int64"), "int64"),
}
_PRECISIONS = {
    "float64": "fp64",
    "complex128": "fp64",
    "float32": "fp32",
    "complex64": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "int8": "int8",
    "uint8": "int8",
    FLOAT4_PAIR: "fp4",
    **dict.fromkeys(_FLOAT8, "fp8"),
}


def named(recorded: str) -> str | None:
    """Translate a type as a capture spells it, which is mostly as C++ does."""
    name = recorded.removeprefix("c10::").lower()
    return name if name in ITEM_SIZES else _IN_CPP.get(name)


def numbered(number: object) -> str | None:
    return _BY_NUMBER.get(number) if type(number) is int else None


def is_floating(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def promoted(dtypes: Iterable[str | None]) -> str | None:
    """Return the type of a result that is computed from tensors of these types."""
    given = set(dtypes)
    known = {dtype for dtype in given if dtype}
    if known != given or not known:
        return None
    if {"float16", "bfloat16"} <= known:
        known.add("float32")
    return max(known, key=lambda dtype: ("complex" in dtype, is_floating(dtype), ITEM_SIZES[dtype], dtype != "bool"))


def precision(dtype: str | None, is_matrix_work: bool) -> str | None:
    """Say which of a device's peaks applies. Outside matrix units, narrow types are computed as float32."""
    found = _PRECISIONS.get(dtype or "")
    return found if is_matrix_work or found == "fp64" else "fp32"
