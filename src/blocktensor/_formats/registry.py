"""The built-in formats, and lookup by name."""

import torch

from .record import E8M0, INT6, NIBBLES, UINT6, Format

_FORMATS = {
    fmt.name: fmt
    for fmt in (
        Format("mxfp8_e4m3", "e4m3", (32,), E8M0, "floor"),
        Format("mxfp8_e5m2", "e5m2", (32,), E8M0, "floor"),
        Format("mxfp6_e2m3", "e2m3", (32,), E8M0, "floor"),
        Format("mxfp6_e3m2", "e3m2", (32,), E8M0, "floor"),
        Format("mxfp4", "e2m1", (32,), E8M0, "floor"),
        Format("mxint8", "fixed8", (32,), E8M0, "floor"),
        Format("nvfp4", "e2m1", (16,), torch.float8_e4m3fn, "two_level"),
        Format("fp8_block", "e4m3", (128, 128), torch.float32, "absmax"),
        Format("fp8", "e4m3", (-1,), torch.float32, "absmax"),
        Format("bfp8", "sm8", (16,), torch.uint8, "max_exponent"),
        Format("bfp4", "sm4", (16,), torch.uint8, "max_exponent"),
        Format("bfp2", "sm2", (16,), torch.uint8, "max_exponent"),
        Format("int8", "int8", (-1,), torch.float32, "symmetric"),
        Format("uint8", "uint8", None, torch.float32, "asymmetric"),
        Format("int4", "int4", (128,), torch.float32, "asymmetric"),
        Format("int4_sym", "int4", (128,), torch.float32, "symmetric"),
        Format("q8_0", "int8", (32,), torch.float16, "ggml_absmax"),
        Format("q4_0", "int4", (32,), torch.float16, "ggml_signed"),
        Format("q4_1", "uint4", (32,), torch.float16, "ggml_offset"),
        Format("q5_0", "int5", (32,), torch.float16, "ggml_signed"),
        Format("q5_1", "uint5", (32,), torch.float16, "ggml_offset"),
        Format("q2_k", "uint2", (16,), NIBBLES, "fit_offset", (256,)),
        Format("q3_k", "int3", (16,), INT6, "fit", (256,)),
        Format("q4_k", "uint4", (32,), UINT6, "fit_offset", (256,)),
        Format("q5_k", "uint5", (32,), UINT6, "fit_offset", (256,)),
        Format("q6_k", "int6", (16,), torch.int8, "fit", (256,)),
        Format("iq4_nl", "iq4", (32,), torch.float16, "fit"),
        Format("iq4_xs", "iq4", (32,), INT6, "fit", (256,)),
        Format("nf4", "nf4", (64,), torch.float32, "absmax"),
        Format("bnb_fp4", "bnb_fp4", (64,), torch.float32, "absmax"),
    )
}
_ALIASES = {"mxfp8": "mxfp8_e4m3"}


def formats() -> dict[str, Format]:
    """Return a new dict that maps the name of every registered format to its `Format`."""
    return dict(_FORMATS)


def register_format(format: Format) -> Format:
    """Make `format` known by its name, and return it.

    Registering an equal record again does nothing. A different record under a known name raises a `ValueError`.
    """
    if not isinstance(format, Format):
        raise TypeError(f"register_format: got a {type(format).__name__}; pass a blocktensor.Format")
    if _FORMATS.setdefault(_ALIASES.get(format.name, format.name), format) != format:
        raise ValueError(f"register_format: the name {format.name!r} belongs to another format; choose a new name")
    return format


def get_format(op: str, format: str | Format) -> Format:
    """Resolve a caller's `format` argument. A record need not be registered, but may not borrow another's name."""
    if isinstance(format, Format):
        if _FORMATS.get(_ALIASES.get(format.name, format.name), format) != format:
            raise ValueError(f"{op}: the name {format.name!r} belongs to another format; choose a new name")
        return format
    if not isinstance(format, str):
        raise TypeError(f"{op}: format is {format!r}; pass a name such as 'mxfp4', or a blocktensor.Format")
    try:
        return _FORMATS[_ALIASES.get(format, format)]
    except KeyError:
        raise ValueError(f"{op}: unknown format {format!r}; use one of {', '.join([*_FORMATS, *_ALIASES])}") from None
